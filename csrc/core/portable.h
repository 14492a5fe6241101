// What lets one header be read by both the C++ compiler and nvcc.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTSVDD_HOST_DEVICE __host__ __device__ inline
#define FASTSVDD_SHARED_INLINE __host__ __device__ __forceinline__
#else
#define FASTSVDD_HOST_DEVICE inline
#define FASTSVDD_SHARED_INLINE FASTSVDD_INLINE  // For formulas that both vector code and CUDA share.
#endif

// For formulas that vector code shares: each instruction set then compiles its own copy.
#define FASTSVDD_INLINE inline __attribute__((always_inline))

namespace fastsvdd {

using std::int64_t;

FASTSVDD_HOST_DEVICE constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
FASTSVDD_HOST_DEVICE constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

}  // namespace fastsvdd
