// Reductions in a fixed order, so that results repeat bit for bit. Every thread of the block must call them.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "core/portable.h"

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDACC__
#define FASTSVDD_UNROLL _Pragma("unroll")
#else
#define FASTSVDD_UNROLL
#endif

namespace fastsvdd::cuda {

constexpr int kWarp = 32;

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Combines the values of each aligned run of `width` lanes, a power of two. `combine` must commute.
template <typename T, typename Combine>
__device__ T reduce_lanes(T value, int width, Combine combine) {
  static_assert(sizeof(T) % sizeof(int) == 0);
  for (int distance = width / 2; distance > 0; distance /= 2) {
    int words[sizeof(T) / sizeof(int)];
    memcpy(words, &value, sizeof(T));
    for (int& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
    T other;
    memcpy(static_cast<void*>(&other), words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

// Gives every thread the combination of all threads' values. The block holds whole warps.
template <typename T, typename Combine>
__device__ T reduce_block(T value, Combine combine) {
  __shared__ int parts[kWarp][sizeof(T) / sizeof(int)];
  value = reduce_lanes(value, kWarp, combine);
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % kWarp == 0) memcpy(parts[threadIdx.x / kWarp], &value, sizeof(T));
  __syncthreads();  // Every warp's part is written.
  memcpy(static_cast<void*>(&value), parts[0], sizeof(T));
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    T other;
    memcpy(static_cast<void*>(&other), parts[warp], sizeof(T));
    value = combine(value, other);
  }
  return value;
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

}  // namespace fastsvdd::cuda
