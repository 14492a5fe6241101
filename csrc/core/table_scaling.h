// Standardises a table's row, and measures how far it lies outside the training range. This is the native form of
// fastsvdd.tables.scaling.TableScaling, which explains the vectors.
#pragma once

#include <cmath>

#include "core/matrix.h"

namespace fastsvdd {

constexpr double kLargestScaled = 1e12;  // Scaled values stop here, so that a float32 network cannot overflow.
constexpr double kLargestExcess = 1e38;  // An excess stops here. ONNX export needs a bound that float32 holds.

struct TableScaling {
  static constexpr int64_t kVectors = 5;

  int64_t columns;
  const double *mean, *inverse_scale, *low, *high, *inverse_unit;

  explicit TableScaling(Matrix<const double> vectors)
      : columns(vectors.columns),
        mean(vectors[0]),
        inverse_scale(vectors[1]),
        low(vectors[2]),
        high(vectors[3]),
        inverse_unit(vectors[4]) {}

  // Writes a finite row in scaled form, and returns log(1 + its distance outside the widened range).
  // Always inlined, so that each instruction set vectorises its own copy.
  template <typename T>
  __attribute__((always_inline)) double scale(const T* __restrict row, float* __restrict scaled) const {
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t column = 0; column < columns; ++column) {
      const double value = row[column];
      // Halves, because the difference of two finite values can overflow, and infinity × 0 is NaN.
      const double standard = (value / 2 - mean[column] / 2) * inverse_scale[column] * 2;
      scaled[column] = static_cast<float>(clamp(standard, -kLargestScaled, kLargestScaled));
      const double below = low[column] - value, above = value - high[column];
      const double beyond = clamp((below > above ? below : above) * inverse_unit[column], 0, kLargestExcess);
      squares += beyond * beyond;
    }
    return squares == 0 ? 0 : std::log(1 + std::sqrt(squares));
  }

 private:
  __attribute__((always_inline)) static double clamp(double value, double least, double most) {
    value = value < least ? least : value;
    return value > most ? most : value;
  }
};

}  // namespace fastsvdd
