#pragma once

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

template <Isa isa>
struct Whitening {
  // Writes L⁻¹, where L is the lower triangle with LLᵀ = scatter + ridge × I. Returns false if that matrix is
  // not positive definite. The bits do not depend on the number of threads.
  static bool solve(Matrix<const double> scatter, double ridge, Matrix<float> inverse, Context context);
};

}  // namespace fastsvdd::cpu
