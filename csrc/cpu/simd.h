// Vectors of the widest registers of the instruction set being compiled, as GCC and Clang vector extensions.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/portable.h"
#include "cpu/isa.h"

// The inner namespace keeps the linker from merging one instruction set's functions with another's.
namespace fastsvdd::cpu::inline FASTSVDD_ISA {

constexpr Isa kIsa = Isa::FASTSVDD_ISA;

template <typename T>
constexpr int kLanes = FASTSVDD_VECTOR_BYTES / sizeof(T);

template <typename T, int lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <typename T, int lanes = kLanes<T>>
using Vector = typename VectorType<T, lanes>::type;

template <typename T>
FASTSVDD_INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename T>
FASTSVDD_INLINE void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <typename T>
FASTSVDD_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // x − 0 is x for every x, so unlike x + 0 it costs nothing.
}

// The sum of the lanes, by halves.
template <typename T, int lanes = kLanes<T>>
FASTSVDD_INLINE T sum(Vector<T, lanes> vector) {
  if constexpr (lanes == 2) {
    return vector[0] + vector[1];
  } else {
    Vector<T, lanes / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return sum<T, lanes / 2>(halves[0] + halves[1]);
  }
}

FASTSVDD_INLINE Vector<float> square_root(Vector<float> vector) {
  for (int lane = 0; lane < kLanes<float>; ++lane) vector[lane] = std::sqrt(vector[lane]);
  return vector;
}

// For a slope from 0 to 1.
FASTSVDD_INLINE Vector<float> leaky_relu(Vector<float> value, float slope) {
  const Vector<float> leaked = value * slope;
  return value > leaked ? value : leaked;
}

// Transposes a square of vectors, by interleaving its two halves once for each bit of a lane's index.
template <typename T>
FASTSVDD_INLINE void transpose(Vector<T> (&rows)[kLanes<T>]) {
  constexpr int lanes = kLanes<T>, half = lanes / 2;
  [&]<int... lane>(std::integer_sequence<int, lane...>) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int bit = 1; bit < lanes; bit *= 2) {
      Vector<T> mixed[lanes];
#pragma GCC unroll 8
      for (int i = 0; i < half; ++i) {
        mixed[2 * i] = __builtin_shufflevector(rows[i], rows[half + i], (lane / 2 + lane % 2 * lanes)...);
        mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[half + i], (half + lane / 2 + lane % 2 * lanes)...);
      }
      ((rows[lane] = mixed[lane]), ...);
    }
  }(std::make_integer_sequence<int, lanes>{});
}

// The result of comparing two Vector<T>, as one bit for each lane.
template <typename T, typename Mask>
FASTSVDD_INLINE uint64_t lane_bits(Mask mask) {
  [[maybe_unused]] constexpr bool single = sizeof(T) == 4;
#if FASTSVDD_VECTOR_BYTES == 64 && defined(__AVX512DQ__)
  return single ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif FASTSVDD_VECTOR_BYTES == 32
  return single ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif FASTSVDD_VECTOR_BYTES == 16 && defined(__x86_64__)
  return single ? _mm_movemask_ps(__m128(mask)) : _mm_movemask_pd(__m128d(mask));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= mask[lane] & (uint64_t{1} << lane);
  return bits;
#endif
}

// ‖a − b‖² over `count` elements.
template <typename T>
FASTSVDD_INLINE T squared_difference(const T* a, const T* b, int64_t count) {
  constexpr int lanes = kLanes<T>;
  const auto square = [&](int64_t at) {
    const Vector<T> difference = load(a + at) - load(b + at);
    return difference * difference;
  };
  Vector<T> even{}, odd{};
  int64_t at = 0;
  for (; at + 2 * lanes <= count; at += 2 * lanes) {
    even += square(at);
    odd += square(at + lanes);
  }
  if (at + lanes <= count) {
    even += square(at);
    at += lanes;
  }
  T total = sum<T>(even + odd);
  for (; at < count; ++at) total += (a[at] - b[at]) * (a[at] - b[at]);
  return total;
}

// While one lives, this thread rounds subnormal numbers to zero. Many x86 cores take a hundred cycles over each.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
