// Exits with 0 if the CUDA soft-boundary loss is right on the distances 1, 4, 9, … and if that work on GPU 1 leaves GPU
// 0 alone. test_emulation.py plants faults in it.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "cuda/loss.h"
#include "cuda/memory.cuh"

int main() {
  constexpr int rows = 100;
  std::vector<double> z(rows), weights(rows), center(1), scratch(fastsvdd::cuda::kScratchBytes / 8);
  std::iota(z.begin(), z.end(), 1);
  const fastsvdd::Context second_gpu{1, 1, nullptr, scratch.data()};
  double loss = 0, radius_squared = 0;
  fastsvdd::cuda::Loss<double>::soft_boundary({z.data(), rows, 1}, center.data(), 0.02, nullptr,
                                              {&loss, &radius_squared, weights.data()}, second_gpu);
  fastsvdd::cuda::Buffer<double>(second_gpu).with_room_for(rows);
  if (has_context[0] || current_context) return std::puts("a context on GPU 0"), 1;
  const bool right = radius_squared == 98 * 98 && std::abs(loss - (99 * 99 + 100 * 100) / 2.0) < 1e-9;
  std::puts(right ? "right" : "wrong result");
  return !right;
}
