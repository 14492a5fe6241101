#pragma once

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

template <Isa isa>
struct Scatter {
  // Adds Σ wᵢ (hᵢ − origin)(hᵢ − origin)ᵀ to the lower triangle of `total`, and Σ wᵢ (hᵢ − origin) to `sum`. What it
  // adds above the diagonal is unspecified. The bits do not depend on the number of threads.
  static void add(Matrix<const float> rows, const float* origin, const float* weights, double* sum,
                  Matrix<double> total, Context context);

  // Writes ReLU(⟨row, a⟩ + b) for each row (a, b) of `units`. `features` has their number of columns, rounded up to 16.
  static void features(Matrix<const float> rows, Matrix<const float> units, Matrix<float> features, Context context);
};

}  // namespace fastsvdd::cpu
