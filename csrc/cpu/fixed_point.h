#pragma once

#include <memory>

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// A frozen linear layer that multiplies in 16-bit integers, of which AVX2 takes twice as many at once as of floats.
//
// Each row of the input and of the weights is scaled to a length just under 2¹⁵ and rounded. By Cauchy–Schwarz no sum
// of their products can then leave 32 bits. A row's bits depend neither on its batch nor on the number of threads.
class FixedPointLinear {
 public:
  static constexpr int64_t kMostInputs = 1 << 20;  // Rounding lengthens a row by up to half the root of this.

  virtual ~FixedPointLinear() = default;
  virtual int64_t inputs() const = 0;
  virtual int64_t outputs() const = 0;

  // A row that is not finite gives NaN.
  virtual void apply(Matrix<const float> rows, Matrix<float> results, Context context) const = 0;
};

// `weight` is outputs × inputs. `bias` may be null.
template <Isa isa>
std::unique_ptr<FixedPointLinear> make_fixed_point_linear(Matrix<const float> weight, const float* bias);

}  // namespace fastsvdd::cpu
