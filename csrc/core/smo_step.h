// One step of sequential minimal optimisation (SMO) of
//
//   min ½ αᵀKα + pᵀα   over 0 ≤ αᵢ ≤ uᵢ, with Σαᵢ fixed,   whose gradient is G = Kα + p.
//
// α is optimal when no row that can rise has a lower gradient than a row that can fall. A step moves weight t to the
// row i that can rise and has the lowest gradient, from a row j that can fall. That changes the objective by
// −t (Gⱼ − Gᵢ) + ½ t² (Kᵢᵢ + Kⱼⱼ − 2Kᵢⱼ), and j is the row for which the best t gains most (Fan, Chen and Lin, 2005).
#pragma once

#include "core/portable.h"

namespace fastsvdd {

// Copies of a row have no curvature between them, and the sigmoid kernel's can be negative.
template <typename T, typename V>
FASTSVDD_SHARED_INLINE V pair_curvature(T rising_diagonal, V falling_diagonal, V between, T least) {
  const V curvature = falling_diagonal + rising_diagonal - 2 * between;
  return curvature > least ? curvature : V{} + least;
}

// Twice the gain of an unbounded step. It is negative where the step would go the wrong way.
template <typename V>
FASTSVDD_SHARED_INLINE V pair_gain(V slope, V curvature) {
  return slope / curvature * (slope > 0 ? slope : -slope);  // In this order, tiny kernel values do not underflow.
}

// Takes the step, and returns its length. A weight that reaches a bound lands on it exactly.
FASTSVDD_HOST_DEVICE double move_weight(double wanted, double& rising, double rising_upper, double& falling) {
  const double room = rising_upper - rising, most = room < falling ? room : falling;
  const double step = wanted < most ? wanted : most;
  rising = step == room ? rising_upper : rising + step;
  falling -= step;
  return step;
}

// The rows that one call optimises, while all others keep their weights.
struct WorkingSet {
  int64_t size;
  double* alpha;
  const double* upper;
  const double* gradient;  // Less a constant that brings it near 0, where float32 resolves it finely.
  double tolerance, least_curvature;
  int64_t most_steps;
};

}  // namespace fastsvdd
