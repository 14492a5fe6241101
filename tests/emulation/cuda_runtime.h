// Stands in for CUDA's header, so that the .cu files compile as C++ and their kernels run on the CPU.
//
// Blocks run one after another, and a block's threads are fibers that switch at barriers and shuffles. One warp runs as
// far as it can before the next, in shuffled order, so a missing barrier gives wrong results.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x = 1;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
int __shfl_xor_sync(unsigned mask, int value, int distance);
void note_launch(const void* kernel);
void run_grid(dim3 blocks, dim3 threads, const std::function<void()>& kernel);

template <typename T>
T atomicAdd(T* target, T value) {
  return std::exchange(*target, *target + value);
}
inline int atomicOr(int* target, int value) { return std::exchange(*target, *target | value); }

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoKernelImageForDevice
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {};
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <typename... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Parameters... arguments) {
  note_launch(reinterpret_cast<const void*>(kernel));
  return run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); }), cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "out of memory"; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// As in CUDA 12, choosing a device creates its context, and a call in a thread that has none chooses device 0.
inline bool has_context[2];
inline thread_local void* current_context;

inline cudaError_t cudaSetDevice(int device) {
  has_context[device] = true, current_context = &has_context[device];
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* data) {
  std::free(data);
  return current_context ? cudaSuccess : cudaSetDevice(0);
}

constexpr int cudaEnableDefault = 0;

inline cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, int) {
  const auto get = +[](void** context) { return *context = current_context, 0; };
  const auto set = +[](void* context) { return current_context = context, 0; };
  *address = std::strcmp(name, "cuCtxGetCurrent") ? reinterpret_cast<void*>(set) : reinterpret_cast<void*>(get);
  return cudaSuccess;
}

inline cudaError_t cudaMalloc(void** data, size_t bytes) {
  return (*data = std::malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

inline cudaError_t cudaMallocHost(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

// So few that a test of some hundred rows fills the card.
inline cudaError_t cudaDeviceGetAttribute(int* multiprocessors, cudaDeviceAttr, int) {
  return *multiprocessors = 3, cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return std::memset(to, value, bytes), cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
