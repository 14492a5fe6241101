#include "cpu/fixed_point.h"

#include <vector>

#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu {
namespace {

using Pair = int32_t;  // Two neighbours of a row, of 16 bits each.

constexpr double kLength = 32000;
constexpr int64_t kRowsAtOnce = 8 * kTileRows;  // So many rows and a panel of weights stay in the second cache.
constexpr int64_t kProductsPerThread = 1 << 22;

struct PairProduct {
  static FASTSVDD_INLINE Vector<Pair> of(Vector<Pair> a, Vector<Pair> b) {
#if FASTSVDD_VECTOR_BYTES == 32
    return Vector<Pair>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }
};

// Writes the row as whole numbers, and returns what one of their units is worth.
float round_row(const float* row, int64_t count, Pair* pairs) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t at = 0; at < count; ++at) squares += double(row[at]) * row[at];
  const float unit = std::sqrt(squares) / kLength;
  if (!std::isnormal(unit)) {
    std::fill_n(pairs, divide_up(count, 2), 0);
    return unit;
  }
  const auto whole = [=, scale = 1 / unit](int64_t at) { return int32_t(std::nearbyint(row[at] * scale)); };
  for (int64_t at = 0; at < count / 2; ++at) pairs[at] = (whole(2 * at) & 0xffff) | whole(2 * at + 1) << 16;
  if (count % 2) pairs[count / 2] = whole(count - 1) & 0xffff;
  return unit;
}

class Layer final : public FixedPointLinear {
 public:
  Layer(Matrix<const float> weight, const float* bias)
      : inputs_(weight.columns),
        outputs_(weight.rows),
        depth_(divide_up(inputs_, 2)),
        weights_(depth_, outputs_),
        units_(weights_.columns()),
        bias_(weights_.columns()) {
    PaddedMatrix<Pair> rounded(kWidth, depth_);
    for (int64_t first = 0; first < outputs_; first += kWidth) {
      const int64_t count = std::min(kWidth, outputs_ - first);
      for (int64_t at = 0; at < count; ++at) units_[first + at] = round_row(weight[first + at], inputs_, rounded[at]);
      copy_transposed<Pair>(rounded.view().row_range(0, count).column_range(0, depth_), weights_.panel(first));
    }
    if (bias) std::copy_n(bias, outputs_, bias_.begin());
  }

  int64_t inputs() const override { return inputs_; }
  int64_t outputs() const override { return outputs_; }

  void apply(Matrix<const float> rows, Matrix<float> results, Context context) const override {
    const int threads = threads_for(rows.rows * inputs_ * outputs_, kProductsPerThread, context);
    // Every thread gets the same number of tiles.
    const int64_t tiles = round_up(divide_up(rows.rows, kRowsAtOnce), threads);
    const int64_t height = round_up(divide_up(rows.rows, tiles), kTileRows);
    PaddedMatrix<Pair> rounded(threads * height, depth_);
    parallel_tiles(rows.rows, height, threads, [&](Range tile, int thread) {
      const Matrix<Pair> own = rounded.view().row_range(thread * height, thread * height + tile.end - tile.begin);
      apply_to_tile(rows.row_range(tile.begin, tile.end), own, results.row_range(tile.begin, tile.end));
    });
  }

 private:
  static constexpr int64_t kWidth = Panels<Pair>::kWidth;

  void apply_to_tile(Matrix<const float> rows, Matrix<Pair> rounded, Matrix<float> results) const {
    float row_units[kRowsAtOnce];
    alignas(64) Pair sums[kRowsAtOnce][kWidth];
    for (int64_t row = 0; row < rows.rows; ++row) row_units[row] = round_row(rows[row], inputs_, rounded[row]);
    for (int64_t first = 0; first < outputs_; first += kWidth) {
      product<PairProduct>(as_is(rounded), weights_.panel(first),
                           [to = sums](int64_t row, int64_t at, Vector<Pair> sum) { store(to[row] + at, sum); });
      const int64_t count = std::min(kWidth, outputs_ - first);
      const float *units = &units_[first], *bias = &bias_[first];
      for (int64_t row = 0; row < rows.rows; ++row) {
        float* __restrict to = results[row] + first;
        for (int64_t at = 0; at < count; ++at) to[at] = sums[row][at] * units[at] * row_units[row] + bias[at];
      }
    }
  }

  int64_t inputs_, outputs_, depth_;
  Panels<Pair> weights_;
  std::vector<float> units_, bias_;
};

}  // namespace

template <Isa isa>
std::unique_ptr<FixedPointLinear> make_fixed_point_linear(Matrix<const float> weight, const float* bias) {
  return std::make_unique<Layer>(weight, bias);
}

template std::unique_ptr<FixedPointLinear> make_fixed_point_linear<kIsa>(Matrix<const float>, const float*);

}  // namespace fastsvdd::cpu
