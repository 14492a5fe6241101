// SMO on a working set whose kernel matrix is at hand. Each step is two vector passes.
#pragma once

#include "core/smo_step.h"
#include "cpu/padded_matrix.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// Follows the largest value in each lane, and where it was.
template <typename T>
struct Largest {
  Vector<T> values = broadcast<T>(-INFINITY), places{};

  FASTSVDD_INLINE void offer(Vector<T> offered, Vector<T> place) {
    places = offered > values ? place : places;
    values = larger(offered, values);
  }

  FASTSVDD_INLINE T value() const { return largest_lane<T>(values); }

  FASTSVDD_INLINE int64_t index() const {
    const int lane = __builtin_ctzll(lane_bits<T>(values == value()));
    return static_cast<int64_t>(places[lane]) + lane;
  }
};

// Returns the number of steps. The matrix's rows are padded to whole vectors with finite values.
template <typename T>
int64_t optimise_working_set(Matrix<const T> kernel, WorkingSet set) {
  [[maybe_unused]] FlushSubnormals flush;
  const int64_t padded = round_up(set.size, kLanes<T>);
  PaddedMatrix<T> vectors(4, padded);
  // A row's two bars are 0 if it can move that way, and otherwise infinite.
  T *gradient = vectors[0], *diagonal = vectors[1], *rising_bar = vectors[2], *falling_bar = vectors[3];
  const auto set_bars = [&](int64_t row) {
    rising_bar[row] = row < set.size && set.alpha[row] < set.upper[row] ? 0 : INFINITY;
    falling_bar[row] = row < set.size && set.alpha[row] > 0 ? 0 : INFINITY;
  };
  for (int64_t row = 0; row < padded; ++row) set_bars(row);
  for (int64_t row = 0; row < set.size; ++row) gradient[row] = set.gradient[row], diagonal[row] = kernel[row][row];

  int64_t rising = 0, falling = 0;
  T step = 0;
  for (int64_t steps = 0;; ++steps) {
    const T *to = kernel[rising], *from = kernel[falling];
    Largest<T> lowest, best;
    Vector<T> highest = broadcast<T>(-INFINITY), place{};
    for (int64_t at = 0; at < padded; at += kLanes<T>, place += T(kLanes<T>)) {
      const Vector<T> updated = load(gradient + at) + step * (load(to + at) - load(from + at));
      store(gradient + at, updated);
      lowest.offer(-updated - load(rising_bar + at), place);
      highest = larger(updated - load(falling_bar + at), highest);
    }
    const T least = -lowest.value();
    if (steps == set.most_steps || !(largest_lane<T>(highest) - least > set.tolerance)) return steps;

    rising = lowest.index(), to = kernel[rising], place = Vector<T>{};
    const T own = diagonal[rising];
    for (int64_t at = 0; at < padded; at += kLanes<T>, place += T(kLanes<T>)) {
      const Vector<T> curvature = pair_curvature(own, load(diagonal + at), load(to + at), T(set.least_curvature));
      best.offer(pair_gain(load(gradient + at) - load(falling_bar + at) - least, curvature), place);
    }
    if (!(best.value() > 0)) return steps;
    falling = best.index();
    const T wanted =
        (gradient[falling] - least) / pair_curvature(own, diagonal[falling], to[falling], T(set.least_curvature));
    step = static_cast<T>(move_weight(wanted, set.alpha[rising], set.upper[rising], set.alpha[falling]));
    set_bars(rising);
    set_bars(falling);
  }
}

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
