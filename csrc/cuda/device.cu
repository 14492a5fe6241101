// CMakeLists.txt also compiles this file on its own, to see whether an nvcc can build the others.
#include "core/kernel.h"
#include "cuda/device.h"
#include "cuda/runtime.cuh"

namespace fastsvdd::cuda {
namespace {

__global__ void nothing() {}

}  // namespace

// Asking about a kernel loads it, which fails just as a launch would on an old driver or an unsupported card.
std::string obstacle(int device) {
  try {
    const OnDevice current(Context{.device = device});
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, nothing));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace fastsvdd::cuda
