// Running sums of vectors of kernel values.
#pragma once

#include <limits>

#include "cpu/vector_math.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// A sum in float64 for each lane.
template <typename T>
struct WideTotal {
  Vector<double> lanes{};

  FASTSVDD_INLINE void add(Vector<T> part) {
    Vector<T, kLanes<double>> pieces[sizeof(double) / sizeof(T)];
    std::memcpy(pieces, &part, sizeof part);
    if constexpr (sizeof(T) == 4) pieces[0] += pieces[1];
#if FASTSVDD_VECTOR_BYTES == 32  // GCC would convert each half on its own, through memory.
    if constexpr (sizeof(T) == 4) return void(lanes += _mm256_cvtps_pd(pieces[0]));
#endif
    lanes += __builtin_convertvector(pieces[0], Vector<double>);
  }
  void scale(double factor) { lanes *= factor; }
  double sum() const { return cpu::sum<double>(lanes); }
};

// A sum of powers of two. Terms are relative to the largest so far, so nothing underflows, and those that cannot change
// the rounded sum are skipped.
template <typename T>
class LogTotal {
 public:
  template <int count>
  FASTSVDD_INLINE void add_powers(const Vector<T> (&exponents)[count]) {
    constexpr T negligible = sizeof(T) == 4 ? 48 : 78, headroom = 2;
    Vector<T> top = broadcast<T>(-INFINITY), part{};
#pragma GCC unroll 16
    for (int at = 0; at < count; ++at) top = larger(top, exponents[at]);
    if (!any_above(top - top_, -negligible)) return;
    if (any_above(top - top_, headroom)) {
      const T old = top_;
      top_ = largest_lane<T>(top);
      total_.scale(std::exp2(static_cast<double>(old) - top_));
    }
#pragma GCC unroll 16
    for (int at = 0; at < count; ++at) part += VectorMath<T>::exp2(exponents[at] - top_);
    total_.add(part);
  }

  double natural_log() const { return top_ * std::numbers::ln2 + std::log(total_.sum()); }

 private:
  WideTotal<T> total_;
  T top_ = std::numeric_limits<T>::lowest();
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
