// Cholesky's elimination turns the rows of [A | I] into [Lᵀ | L⁻¹]. It takes them a band at a time: one product
// subtracts all earlier rows from the band, and then the band's own rows are eliminated in turn. For a few hundred
// features this is several times quicker than LAPACK's two calls, and it does not wait on idle threads.
#include "cpu/whitening.h"

#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kBand = 24;  // Whole tiles of rows, and whole vectors of columns.
constexpr int64_t kPanel = 48;
constexpr int64_t kProductsPerThread = 1 << 20;

// Subtracts what the rows from `first` up to the band contribute to these columns of it.
void subtract_earlier(Matrix<double> upper, Matrix<double> target, Range band, int64_t first, Range columns) {
  const Matrix<double> part = target.column_range(columns.begin, columns.end);
  product(transposed(upper.row_range(first, band.begin).column_range(band.begin, band.end)),
          part.row_range(first, band.begin),
          [to = part.row_range(band.begin, band.end)](int64_t row, int64_t column, Vector<double> value) {
            store(to[row] + column, load(to[row] + column) - value);
          });
}

void eliminate(Matrix<double> upper, Matrix<double> target, Range band, int64_t row, double scale, Range columns) {
  double* __restrict values = target[row];
  for (int64_t earlier = band.begin; earlier < row; ++earlier) {
    const double multiple = upper[earlier][row], *__restrict others = target[earlier];
    for (int64_t at = columns.begin; at < columns.end; ++at) values[at] -= multiple * others[at];
  }
  for (int64_t at = columns.begin; at < columns.end; ++at) values[at] *= scale;
}

}  // namespace

template <Isa isa>
bool Whitening<isa>::solve(Matrix<const double> scatter, double ridge, Matrix<float> inverse, Context context) {
  const int64_t size = scatter.rows;
  PaddedMatrix<double> upper_values(size, size), lower_values(size, size);
  const Matrix<double> upper = upper_values.view(), lower = lower_values.view();
  for (int64_t row = 0; row < size; ++row) {
    for (int64_t at = row; at < size; ++at) upper[row][at] = scatter[row][at];
    upper[row][row] += ridge, lower[row][row] = 1;
  }
  for (int64_t top = 0; top < size; top += kBand) {
    const Range band{top, std::min(top + kBand, size)};
    // Left of the band's diagonal only L⁻¹ has values, and from there on only Lᵀ.
    const int64_t left = divide_up(top, kPanel), panels = left + divide_up(size - top, kPanel);
    parallel_tiles(panels, 1, threads_for(kBand * top * size, kProductsPerThread, context), [&](Range panel, int) {
      const int64_t begin = panel.begin < left ? panel.begin * kPanel : top + (panel.begin - left) * kPanel;
      if (panel.begin < left)
        return subtract_earlier(upper, lower, band, begin, {begin, std::min(begin + kPanel, top)});
      subtract_earlier(upper, upper, band, 0, {begin, std::min(begin + kPanel, upper.columns)});
    });
    for (int64_t row = band.begin; row < band.end; ++row) {
      double pivot = upper[row][row];
      for (int64_t earlier = band.begin; earlier < row; ++earlier) pivot -= upper[earlier][row] * upper[earlier][row];
      if (!(pivot > 0)) return false;
      eliminate(upper, upper, band, row, 1 / std::sqrt(pivot), {row, size});
      eliminate(upper, lower, band, row, 1 / std::sqrt(pivot), {0, row + 1});
      std::copy_n(lower[row], size, inverse[row]);
    }
  }
  return true;
}

template struct Whitening<kIsa>;

}  // namespace fastsvdd::cpu
