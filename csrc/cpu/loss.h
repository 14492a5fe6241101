#pragma once

#include "core/context.h"
#include "core/loss.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// The loss operators. Those that return a loss or a radius need at least one row.
template <Isa isa, typename T>
struct Loss {
  using Input = T;  // Of z and its gradient.
  using Real = T;   // Of the centre, distances and losses.

  static void squared_distance(Matrix<const T> z, const T* center, T* distances, Context context);
  static void radius_squared(const T* distances, int64_t rows, double nu, T* radius_squared, Context context);

  // The loss and its gradient in z, in one pass over z.
  static void one_class(Matrix<const T> z, const T* center, T* loss, Matrix<T> gradient, Context context);

  // Solves for the radius if `given_radius_squared` is null.
  static void soft_boundary(Matrix<const T> z, const T* center, double nu, const T* given_radius_squared,
                            SoftBoundaryOutput<T> output, Context context);

  // The backward pass of the distances and of the soft boundary.
  static void distance_gradient(Matrix<const T> z, const T* center, DistanceDerivative<T> derivative,
                                Matrix<T> gradient, Context context);

  // The steps that follow the distances, for callers that already have them.
  static double mean(const T* distances, int64_t rows);
  static Hinge hinge(const T* distances, int64_t rows, T radius_squared);
};

}  // namespace fastsvdd::cpu
