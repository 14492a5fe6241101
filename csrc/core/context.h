#pragma once

namespace fastsvdd {

// Where a call runs. Python reads it from torch for every call, so the module keeps no such state.
struct Context {
  int threads = 1;
  int device = -1;          // The CUDA device's index, or -1 for the CPU.
  void* stream = nullptr;   // A cudaStream_t.
  void* scratch = nullptr;  // On a GPU, cuda::kScratchBytes from torch's allocator.

  bool on_cuda() const { return device >= 0; }
};

}  // namespace fastsvdd
