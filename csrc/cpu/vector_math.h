// Elementary functions of vectors.
#pragma once

#include <array>
#include <numbers>

#include "cpu/simd.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

template <typename V>
FASTSVDD_INLINE V larger(V a, V b) {
#if FASTSVDD_VECTOR_BYTES == 32  // Where one side is a constant, GCC would compare and blend.
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_max_ps(a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return _mm256_max_pd(a, b);
#endif
  return a > b ? a : b;
}

template <typename V>
FASTSVDD_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <typename T, int lanes = kLanes<T>>
FASTSVDD_INLINE T largest_lane(Vector<T, lanes> vector) {
  if constexpr (lanes == 2) {
    return larger<T>(vector[0], vector[1]);
  } else {
    Vector<T, lanes / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return largest_lane<T, lanes / 2>(larger(halves[0], halves[1]));
  }
}

template <typename T>
FASTSVDD_INLINE bool any_above(Vector<T> vector, T bound) {
  return lane_bits<T>(vector > bound) != 0;
}

template <typename T>
struct VectorMath {
  // 2ˣ for x up to about 0, within two units in the last place. It is exactly 1 at 0, and 0 where it would be
  // subnormal.
  static FASTSVDD_INLINE Vector<T> exp2(Vector<T> x) {
    constexpr int mantissa = kSingle ? 23 : 52, bias = kSingle ? 127 : 1023;
    using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>>;
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
    constexpr T rounder = T(3) * (uint64_t{1} << (mantissa - 1)) + bias;
    x = larger(x, broadcast<T>(-bias));
    const Vector<T> rounded = x + rounder, fraction = x - (rounded - rounder);
    Vector<T> power = broadcast(kCoefficients.back());
#pragma GCC unroll 16
    for (int at = kCoefficients.size() - 2; at >= 0; --at) power = power * fraction + kCoefficients[at];
    return power * Vector<T>(Bits(rounded) << mantissa);
  }

  static FASTSVDD_INLINE Vector<T> tanh(Vector<T> x) {
    const Vector<T> decay = exp2(larger(x, -x) * T(-2 * std::numbers::log2e)), size = (1 - decay) / (1 + decay);
    return x < 0 ? -size : size;
  }

 private:
  static constexpr bool kSingle = sizeof(T) == 4;

  // Of 2ˣ on [−½, ½]: a fit of least relative error in float32, and Taylor's series in float64.
  static constexpr auto kCoefficients = [] {
    if constexpr (kSingle) {
      return std::array<T, 6>{1, 0.693146978f, 0.24022242f, 0.0555073377f, 0.00967151754f, 0.00132647352f};
    } else {
      std::array<T, 13> series{1};
      for (int at = 1; at < 13; ++at) series[at] = series[at - 1] * std::numbers::ln2 / at;
      return series;
    }
  }();
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
