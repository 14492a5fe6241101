// Reads and writes a matrix's rows 16 bytes at a time, with a run of lanes on each row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/loss.h"
#include "cuda/reduce.cuh"

namespace fastsvdd::cuda {

__device__ inline float widen(float value) { return value; }
__device__ inline double widen(double value) { return value; }
__device__ inline float widen(Half value) { return __half2float(__ushort_as_half(value.bits)); }
__device__ inline float widen(BFloat16 value) { return __bfloat162float(__ushort_as_bfloat16(value.bits)); }

__device__ inline void narrow(float value, float& to) { to = value; }
__device__ inline void narrow(double value, double& to) { to = value; }
__device__ inline void narrow(float value, Half& to) { to.bits = __half_as_ushort(__float2half(value)); }
__device__ inline void narrow(float value, BFloat16& to) { to.bits = __bfloat16_as_ushort(__float2bfloat16(value)); }

template <typename T, int size>
struct alignas(sizeof(T) * size) Pack {
  T values[size];
};

// How rows are dealt out. A row's sum has the same order in every batch of the same width and alignment.
struct RowLayout {
  bool packed;
  int lanes;  // On each row: a power of two, up to a warp.

  template <typename T>
  static RowLayout of(Matrix<const T> z, const void* output = nullptr) {
    constexpr int64_t size = 16 / sizeof(T);
    const bool packed = z.columns % size == 0 && (uintptr_t(z.data) | uintptr_t(output)) % 16 == 0;
    int lanes = 1;
    while (lanes < kWarp && lanes * (packed ? size : 1) < z.columns) lanes *= 2;
    return {packed, lanes};
  }
};

template <int size, typename T, typename Real>
__device__ Real part_of_distance(const T* row, const Real* center, int64_t columns, int lanes) {
  Real sum = 0;
  for (int64_t first = threadIdx.x % lanes * size; first < columns; first += lanes * size) {
    const Pack<T, size> pack = *reinterpret_cast<const Pack<T, size>*>(row + first);
    for (int at = 0; at < size; ++at) {
      const Real difference = widen(pack.values[at]) - center[first + at];
      sum += difference * difference;
    }
  }
  return sum;
}

template <int size, typename T, typename Real>
__device__ void write_gradient(const T* row, const Real* center, int64_t columns, int lanes, Real slope, T* to) {
  for (int64_t first = threadIdx.x % lanes * size; first < columns; first += lanes * size) {
    Pack<T, size> pack{};
    if (slope != 0) {  // Rows inside a soft boundary, which are most rows, are not read again.
      pack = *reinterpret_cast<const Pack<T, size>*>(row + first);
      for (int at = 0; at < size; ++at) narrow(slope * (widen(pack.values[at]) - center[first + at]), pack.values[at]);
    }
    *reinterpret_cast<Pack<T, size>*>(to + first) = pack;
  }
}

}  // namespace fastsvdd::cuda
