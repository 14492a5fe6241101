// Deep SVDD's two objectives as functions of the squared distances dᵢ = ‖zᵢ − c‖² of n rows:
//
//   one class       (1/n) Σ dᵢ
//   soft boundary   R² + (1/νn) Σ max(0, dᵢ − R²)
#pragma once

#include "core/portable.h"

namespace fastsvdd {

// ⌊share × count⌋ for a share that was written in decimal: in binary, 0.29 × 100 falls just short of 29.
FASTSVDD_HOST_DEVICE int64_t whole_share(int64_t count, double share) {
  return static_cast<int64_t>(share * static_cast<double>(count) * (1 + 0x1p-50));
}

// How many rows may lie strictly outside the sphere. The objective is piecewise linear in R² with slope
// 1 − outside/νn, so its smallest minimiser is the next distance down, or 0 if every row may be outside.
FASTSVDD_HOST_DEVICE int64_t rows_outside(int64_t rows, double nu) {
  const int64_t outside = whole_share(rows, nu);
  return nu < 1 && outside == rows ? rows - 1 : outside;
}

// How a batch's distances fall around R².
struct Hinge {
  double excess = 0;    // Σ max(0, dᵢ − R²), and NaN if any term is.
  int64_t outside = 0;  // Rows with dᵢ > R².
  int64_t on = 0;       // Rows with dᵢ = R².
};

// The soft-boundary loss of one batch, and its derivative in each distance.
template <typename T>
struct SoftBoundary {
  T radius_squared;
  T loss;
  T weight_outside;
  T weight_on;

  // A radius that was `solved` from the batch moves with the rows on the sphere, so they share its derivative.
  FASTSVDD_HOST_DEVICE SoftBoundary(T radius_squared, bool solved, Hinge hinge, int64_t rows, double nu)
      : radius_squared(radius_squared) {
    const double weight = 1 / (nu * static_cast<double>(rows));
    const double left_over = 1 - weight * static_cast<double>(hinge.outside);
    // With a tiny ν the weight may overflow, and no row needs it.
    loss = static_cast<T>(radius_squared + (hinge.excess == 0 ? 0 : weight * hinge.excess));
    weight_outside = static_cast<T>(weight);
    weight_on = solved && hinge.on > 0 ? static_cast<T>((hinge.outside ? left_over : 1) / hinge.on) : T(0);
  }

  // ∂loss/∂d. It is NaN if d or R² is, so that a gradient never hides a NaN.
  FASTSVDD_HOST_DEVICE T weight(T distance) const {
    if (distance > radius_squared) return weight_outside;
    if (distance < radius_squared) return 0;
    return distance == radius_squared ? weight_on : distance + radius_squared;
  }
};

// Where the soft-boundary loss leaves its results.
template <typename T>
struct SoftBoundaryOutput {
  T* loss;
  T* radius_squared;
  T* weights;  // ∂loss/∂dᵢ for each row.
};

// ∂(the caller's loss)/∂dᵢ = *upstream × weights[i], where a null pointer stands for 1.
template <typename T>
struct DistanceDerivative {
  const T* weights;
  const T* upstream;

  // The multiple of zᵢ − c that is row i's gradient.
  FASTSVDD_HOST_DEVICE T slope(int64_t row) const {
    return 2 * (upstream ? *upstream : T(1)) * (weights ? weights[row] : T(1));
  }
};

}  // namespace fastsvdd
