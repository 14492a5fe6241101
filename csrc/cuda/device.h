#pragma once

#include <cstdint>
#include <string>

namespace fastsvdd::cuda {

// What `Context::scratch` must hold. It is the most that torch's allocator serves from its pool of small blocks.
constexpr std::int64_t kScratchBytes = 1 << 20;

// Why this build's kernels cannot run on the device, or nothing if they can.
std::string obstacle(int device);

}  // namespace fastsvdd::cuda
