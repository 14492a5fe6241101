// Launches, copies and errors.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/context.h"
#include "core/portable.h"

namespace fastsvdd::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  std::string message = std::string("CUDA: ") + cudaGetErrorString(status) + ".";
  if (status == cudaErrorMemoryAllocation) {
    message += " Free memory with torch.cuda.empty_cache(), use fewer rows, or pass device='cpu'.";
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += " Update the driver, or build fastsvdd with an nvcc no newer than the driver.";
  } else if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += " Install fastsvdd again with CMAKE_CUDA_ARCHITECTURES=native, and an nvcc that supports this card.";
  }
  throw std::runtime_error(message);
}

inline cudaStream_t stream_of(Context context) { return static_cast<cudaStream_t>(context.stream); }

// Makes the context's device this thread's current one while it lives.
class OnDevice {
 public:
  explicit OnDevice(Context context) : wanted_(context.device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != wanted_) check(cudaSetDevice(wanted_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }

 private:
  int wanted_, previous_ = 0;
};

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Context context,
            std::type_identity_t<Parameters>... arguments) {
  if (blocks == 0) return;
  const OnDevice device(context);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks)), config.blockDim = dim3(threads);
  config.stream = stream_of(context);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename T>
void copy(T* to, const T* from, int64_t count, cudaMemcpyKind kind, Context context) {
  const OnDevice device(context);
  check(cudaMemcpyAsync(to, from, sizeof(T) * count, kind, stream_of(context)));
}

inline void wait_for(Context context) {
  const OnDevice device(context);
  check(cudaStreamSynchronize(stream_of(context)));
}

inline int multiprocessors(Context context) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device));
  return count;
}

}  // namespace fastsvdd::cuda
