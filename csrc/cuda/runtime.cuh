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

// A function of the driver, to which the module does not link.
template <typename Argument>
auto driver_function(const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault));
#endif
  if (!address) check(cudaErrorInsufficientDriver);
  return reinterpret_cast<int (*)(Argument)>(address);
}

// Makes the context's device this thread's current one while it lives. It then puts back the driver's context, which
// may be none. Putting back the device would create a context on GPU 0, of hundreds of megabytes, for a job on GPU 1.
class OnDevice {
 public:
  explicit OnDevice(Context context) {
    static const auto get_current = driver_function<void**>("cuCtxGetCurrent");
    static const auto set_current = driver_function<void*>("cuCtxSetCurrent");
    get_current(&previous_);
    restore_ = set_current;
    check(cudaSetDevice(context.device));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() { restore_(previous_); }

 private:
  void* previous_ = nullptr;
  int (*restore_)(void*);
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
