// Launches, errors and memory. This is the only file that calls the CUDA runtime.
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
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += " Install fastsvdd again with CMAKE_CUDA_ARCHITECTURES=native.";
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

// Device memory for the solver, which runs outside torch's allocator and outside graphs. It only grows.
template <typename T>
class Buffer {
 public:
  explicit Buffer(Context context) : context_(context) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  T* data() const { return data_; }

  T* with_room_for(int64_t count) {
    if (count <= capacity_) return data_;
    const OnDevice device(context_);
    check(cudaFree(data_));
    data_ = nullptr, capacity_ = 0;
    check(cudaMalloc(reinterpret_cast<void**>(&data_), sizeof(T) * count));
    capacity_ = count;
    return data_;
  }

  T* upload(const T* from, int64_t count) { return copy(with_room_for(count), from, count, cudaMemcpyHostToDevice); }
  void download(T* to, int64_t count) const { copy(to, data_, count, cudaMemcpyDeviceToHost); }

 private:
  T* copy(T* to, const T* from, int64_t count, cudaMemcpyKind kind) const {
    const OnDevice device(context_);
    check(cudaMemcpyAsync(to, from, sizeof(T) * count, kind, stream_of(context_)));
    check(cudaStreamSynchronize(stream_of(context_)));
    return to;
  }

  Context context_;
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

}  // namespace fastsvdd::cuda
