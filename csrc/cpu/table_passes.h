// Single passes over a table's values. fastsvdd.ops.tables gives the formulas of the hashes.
#pragma once

#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

template <Isa isa, typename T>
struct TablePasses {
  static bool all_finite(const T* values, int64_t count);

  // There is a multiplier for each column.
  static void fingerprints(Matrix<const T> rows, const int64_t* multipliers, int64_t* prints);
  static uint64_t digest(Matrix<const T> rows, const int64_t* multipliers);

  // The mean row under shares that sum to 1, and each row's squared distance from it.
  static void moments(Matrix<const T> rows, const double* shares, double* mean, double* squares);
};

}  // namespace fastsvdd::cpu
