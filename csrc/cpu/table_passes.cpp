#include "cpu/table_passes.h"

#include <algorithm>
#include <bit>

#include "cpu/simd.h"

namespace fastsvdd::cpu {
namespace {

// The hash of a row whose values are first rounded to a `Rounded`.
template <typename Rounded, typename T>
int64_t fingerprint(const T* row, const int64_t* multipliers, int64_t columns) {
  uint64_t total = 0;
  for (int64_t column = 0; column < columns; ++column) {
    const auto bits = std::bit_cast<int64_t>(double{static_cast<Rounded>(row[column])} + 0.0);
    total += static_cast<uint64_t>(bits ^ (bits >> 32)) * static_cast<uint64_t>(multipliers[column]);
  }
  return static_cast<int64_t>(total);
}

}  // namespace

template <Isa isa, typename T>
bool TablePasses<isa, T>::all_finite(const T* values, int64_t count) {
  // x − x is 0 for a finite x, and otherwise NaN. Those zeros have no bit set.
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  Bits any = 0;
  for (int64_t at = 0; at < count; ++at) any |= std::bit_cast<Bits>(values[at] - values[at]);
  return any == 0;
}

template <Isa isa, typename T>
void TablePasses<isa, T>::fingerprints(Matrix<const T> rows, const int64_t* multipliers, int64_t* prints) {
  for (int64_t row = 0; row < rows.rows; ++row) prints[row] = fingerprint<double>(rows[row], multipliers, rows.columns);
}

template <Isa isa, typename T>
uint64_t TablePasses<isa, T>::digest(Matrix<const T> rows, const int64_t* multipliers) {
  uint64_t total = 0;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const int64_t print = fingerprint<float>(rows[row], multipliers, rows.columns);
    total += static_cast<uint64_t>(print ^ (print >> 29));
  }
  return total;
}

template <Isa isa, typename T>
void TablePasses<isa, T>::moments(Matrix<const T> rows, const double* shares, double* mean, double* squares) {
  std::fill_n(mean, rows.columns, 0.0);
  for (int64_t row = 0; row < rows.rows; ++row) {
    const double share = shares[row];
#pragma omp simd
    for (int64_t column = 0; column < rows.columns; ++column) mean[column] += share * rows[row][column];
  }
  for (int64_t row = 0; row < rows.rows; ++row) {
    double square = 0;
#pragma omp simd reduction(+ : square)
    for (int64_t column = 0; column < rows.columns; ++column) {
      const double deviation = rows[row][column] - mean[column];
      square += deviation * deviation;
    }
    squares[row] = square;
  }
}

template struct TablePasses<kIsa, float>;
template struct TablePasses<kIsa, double>;

}  // namespace fastsvdd::cpu
