// Kernel functions, and the rows that they compare.
#pragma once

#include <cmath>
#include <numbers>
#include <variant>

#include "core/matrix.h"

namespace fastsvdd {

// A kernel's value is a function of one number, its argument: −γ‖x − y‖² log₂e for the Gaussian, and ⟨x, y⟩ for the
// rest.
struct KernelFunction {
  enum Kind { kGaussian, kLinear, kPolynomial, kSigmoid, kPrecomputed };  // As in runtime/array_ops.py's KINDS.

  Kind kind;
  double gamma, coef0;
  int degree;

  // Coordinates are multiplied by this, so that the Gaussian's argument is minus a squared distance.
  FASTSVDD_HOST_DEVICE double coordinate_scale() const {
    return kind == kGaussian ? sqrt(gamma) * sqrt(std::numbers::log2e) : 1;
  }

  // V is a number or a vector of them, and Math has `exp2` and `tanh` for it.
  template <typename Math, typename T, typename V>
  FASTSVDD_SHARED_INLINE V value(V argument) const {
    if (kind == kGaussian) return Math::exp2(argument);
    if (kind == kLinear || kind == kPrecomputed) return argument;
    V base = argument * static_cast<T>(gamma) + static_cast<T>(coef0);
    if (kind == kSigmoid) return Math::tanh(base);
    V power = V{} + 1;
    for (int exponent = degree; exponent > 0; exponent /= 2, base *= base) {
      if (exponent % 2) power *= base;
    }
    return power;
  }
};

// Centring in float64, before any rounding to T, keeps the differences between rows that lie far from 0. The result
// stops where squares would overflow; a Gaussian is long since 0 there.
template <typename T>
FASTSVDD_SHARED_INLINE T gaussian_coordinate(double value, double origin, double scale) {
  constexpr double largest = sizeof(T) == 4 ? 1e15 : 1e140;
  double scaled = (value - origin) * scale;
  scaled = scaled < -largest ? -largest : scaled;
  return static_cast<T>(scaled > largest ? largest : scaled);
}

// Compressed sparse rows, in which no column is repeated.
struct SparseMatrix {
  const double* values;
  const int32_t* positions;
  const int64_t* starts;
  int64_t rows, columns;
};

// With a precomputed kernel, a row holds its kernel values with all training rows.
using Table = std::variant<Matrix<const float>, Matrix<const double>, SparseMatrix>;

inline int64_t rows_of(const Table& table) {
  return std::visit([](const auto& matrix) { return matrix.rows; }, table);
}

inline int64_t columns_of(const Table& table) {
  return std::visit([](const auto& matrix) { return matrix.columns; }, table);
}

// Some rows of a table. Without an index, they are the first `count`.
struct Selection {
  const int64_t* index;
  int64_t count;

  FASTSVDD_HOST_DEVICE int64_t operator[](int64_t at) const { return index ? index[at] : at; }
};

// For each query, pairs (begin, end) of positions in the support that it leaves out. It may have no columns.
using Exclusions = Matrix<const int64_t>;

// For each query, the squared distance to its nearest centre, and the position of that centre.
struct Neighbours {
  double* distances;
  int64_t* indices;
};

enum class Precision { float32, float64 };

}  // namespace fastsvdd
