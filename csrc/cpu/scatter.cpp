#include "cpu/scatter.h"

#include <vector>

#include "cpu/dense_layers.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kWidth = Panels<float>::kWidth;
constexpr int64_t kRowsPacked = 1024;  // A float32 sum has no more terms than this.
constexpr int64_t kDepth = 128;        // So many rows of a panel fit in the first cache.
constexpr int64_t kProductsPerThread = 1 << 22;

void pack(Matrix<const float> rows, const float* origin, const float* weights, Matrix<float> panel, double* sum) {
  float sums[kWidth] = {};
  for (int64_t row = 0; row < rows.rows; ++row) {
    const float root = std::sqrt(weights[row]);
    const float* __restrict from = rows[row];
    float* __restrict to = panel[row];
    for (int64_t at = 0; at < rows.columns; ++at) to[at] = root * (from[at] - origin[at]), sums[at] += root * to[at];
  }
  for (int64_t at = 0; at < rows.columns; ++at) sum[at] += sums[at];
}

// Adds leftᵀ right to `total`.
void add_square(Matrix<const float> left, Matrix<const float> right, Matrix<double> total) {
  alignas(64) float sums[kWidth][kWidth] = {};
  for (int64_t top = 0; top < left.rows; top += kDepth) {
    const int64_t bottom = std::min(top + kDepth, left.rows);
    product(
        transposed(left.row_range(top, bottom)), right.row_range(top, bottom),
        [to = sums](int64_t row, int64_t at, Vector<float> value) { store(to[row] + at, load(to[row] + at) + value); });
  }
  for (int64_t row = 0; row < total.rows; ++row) {
    for (int64_t at = 0; at < total.columns; ++at) total[row][at] += sums[row][at];
  }
}

}  // namespace

template <Isa isa>
void Scatter<isa>::add(Matrix<const float> rows, const float* origin, const float* weights, double* sum,
                       Matrix<double> total, Context context) {
  const int64_t width = rows.columns, panels = divide_up(width, kWidth);
  const auto end_of = [=](int64_t first) { return std::min(first + kWidth, width); };
  std::vector<std::pair<int64_t, int64_t>> squares;
  for (int64_t row = 0; row < width; row += kWidth) {
    for (int64_t column = 0; column <= row; column += kWidth) squares.emplace_back(row, column);
  }
  Panels<float> packed(std::min(rows.rows, kRowsPacked), width);
  for (int64_t top = 0; top < rows.rows; top += kRowsPacked) {
    const Matrix<const float> part = rows.row_range(top, std::min(top + kRowsPacked, rows.rows));
    const int threads = threads_for(part.rows * width * width / 2, kProductsPerThread, context);
    parallel_tiles(panels, 1, threads, [&](Range panel, int) {
      const int64_t first = panel.begin * kWidth;
      pack(part.column_range(first, end_of(first)), origin + first, weights + top, packed.panel(first), sum + first);
    });
    parallel_tiles(std::ssize(squares), 1, threads, [&](Range square, int) {
      [[maybe_unused]] FlushSubnormals flush;
      const auto [row, column] = squares[square.begin];
      add_square(packed.panel(row).row_range(0, part.rows), packed.panel(column),
                 total.row_range(row, end_of(row)).column_range(column, end_of(column)));
    });
  }
}

template <Isa isa>
void Scatter<isa>::features(Matrix<const float> rows, Matrix<const float> units, Matrix<float> features,
                            Context context) {
  const float one = 1;
  const DenseLayer layer(units, &one);
  const int threads = threads_for(rows.rows * units.rows * units.columns, kProductsPerThread, context);
  parallel_tiles(rows.rows, kRowsAtOnce, threads, [&](Range part, int) {
    layer.apply(rows.row_range(part.begin, part.end), 0, features.row_range(part.begin, part.end));
  });
}

template struct Scatter<kIsa>;

}  // namespace fastsvdd::cpu
