#pragma once

#include <type_traits>

#include "core/context.h"
#include "core/loss.h"
#include "core/matrix.h"
#include "cuda/device.h"

namespace fastsvdd::cuda {

// The 16-bit types, for code that cannot include CUDA's headers.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The operators of cpu/loss.h. None copies to the host or allocates, so a CUDA graph can capture them.
template <typename T>
struct Loss {
  using Input = T;
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

  static void squared_distance(Matrix<const T> z, const Real* center, Real* distances, Context context);
  static void radius_squared(const Real* distances, int64_t rows, double nu, Real* radius_squared, Context context);
  static void soft_boundary(Matrix<const T> z, const Real* center, double nu, const Real* given_radius_squared,
                            SoftBoundaryOutput<Real> output, Context context);
  static void distance_gradient(Matrix<const T> z, const Real* center, DistanceDerivative<Real> derivative,
                                Matrix<T> gradient, Context context);
};

}  // namespace fastsvdd::cuda
