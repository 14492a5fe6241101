// Memory for the solver, which runs outside torch's allocator and outside graphs.
#pragma once

#include <algorithm>
#include <cstring>

#include "cuda/runtime.cuh"

namespace fastsvdd::cuda {

enum class Where { device, pinned_host };

// It only grows, and growing loses what it held.
template <typename T, Where where = Where::device>
class Buffer {
 public:
  explicit Buffer(Context context) : context_(context) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    try {
      const OnDevice device(context_);
      release();
    } catch (const std::runtime_error&) {  // A device that has failed has already raised its error.
    }
  }

  T* data() const { return data_; }

  // Allocating waits for the whole device, so a buffer that grows again at least doubles.
  T* with_room_for(int64_t count) {
    if (count <= capacity_) return data_;
    count = std::max(count, 2 * capacity_);
    const OnDevice device(context_);
    check(release());
    data_ = nullptr, capacity_ = 0;
    void** address = reinterpret_cast<void**>(&data_);
    check(where == Where::device ? cudaMalloc(address, sizeof(T) * count) : cudaMallocHost(address, sizeof(T) * count));
    capacity_ = count;
    return data_;
  }

  // From pageable memory, which the caller may reuse at once.
  T* upload(const T* from, int64_t count) {
    copy(with_room_for(count), from, count, cudaMemcpyHostToDevice, context_);
    return data_;
  }

 private:
  cudaError_t release() { return where == Where::device ? cudaFree(data_) : cudaFreeHost(data_); }

  Context context_;
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

// The arguments and results of one step of the solver, in 8-byte words. They go up in one copy and come back in one,
// through pinned memory, and the host waits only for the second.
class Parcel {
 public:
  explicit Parcel(Context context) : context_(context), host_(context), device_(context) {}

  void open(int64_t words) { host_.with_room_for(words), device_.with_room_for(words), used_ = 0; }

  // Returns where the values will be on the device.
  template <typename T>
  T* put(const T* values, int64_t count) {
    std::memcpy(host_.data() + used_, values, sizeof(T) * count);
    return room_for<T>(count);
  }

  template <typename T>
  T* room_for(int64_t count) {
    static_assert(sizeof(T) == sizeof(Word));
    used_ += count;
    return reinterpret_cast<T*>(device_.data() + used_ - count);
  }

  void send() { copy(device_.data(), host_.data(), used_, cudaMemcpyHostToDevice, context_); }

  // Waits for the device, and brings back everything from `first` on.
  void fetch(const void* first) {
    copy(host_.data() + offset(first), device_.data() + offset(first), used_ - offset(first), cudaMemcpyDeviceToHost,
         context_);
    wait_for(context_);
  }

  template <typename T>
  void take(const T* on_device, int64_t count, T* to) const {
    std::memcpy(to, host_.data() + offset(on_device), sizeof(T) * count);
  }

 private:
  using Word = int64_t;

  int64_t offset(const void* on_device) const { return static_cast<const Word*>(on_device) - device_.data(); }

  Context context_;
  Buffer<Word, Where::pinned_host> host_;
  Buffer<Word> device_;
  int64_t used_ = 0;
};

}  // namespace fastsvdd::cuda
