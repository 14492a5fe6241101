// The scheduler behind cuda_runtime.h, for x86-64. swapcontext would make a system call at every switch.
#include <dlfcn.h>
#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Pushes the registers that a call must keep, leaves the stack pointer in *from, and pops them from `to`.
extern "C" void fastsvdd_switch_stacks(void** from, void* to);
asm(".pushsection .text\n.hidden fastsvdd_switch_stacks\n.globl fastsvdd_switch_stacks\nfastsvdd_switch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");

namespace {

constexpr size_t kStackWords = 8 << 10;
constexpr unsigned kWarp = 32, kMostThreads = 1024;

enum class Wait { nothing, shuffle, barrier, next_block };

struct Fiber {
  std::unique_ptr<void*[]> stack;
  void* top;
  Wait wait;
  int offered[2];  // By turns, so that a lane can offer its next value before the others have read its last.
  unsigned shuffles;
};

Fiber fibers[kMostThreads];
const std::function<void()>* running;
void* scheduler;
const void* scheduler_stack;
size_t scheduler_bytes;
std::minstd_rand random_order;

void arrived() {
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_bytes);
}

void wait_for(Wait wait) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.wait = wait;
  void* fake_stack;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_bytes);
  fastsvdd_switch_stacks(&fiber.top, scheduler);
  arrived();
}

[[noreturn]] void fiber_main() {
  for (arrived();; wait_for(Wait::next_block)) (*running)();
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (!fiber.stack) {
    fiber.stack = std::make_unique<void*[]>(kStackWords);
    fiber.stack[kStackWords - 2] = reinterpret_cast<void*>(fiber_main);
    fiber.top = &fiber.stack[kStackWords - 8];
  }
  void* fake_stack;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, fiber.stack.get(), 8 * kStackWords);
  fastsvdd_switch_stacks(&scheduler, fiber.top);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void require(bool condition, const char* message) {
  if (!condition) std::fprintf(stderr, "CUDA emulation: %s\n", message), std::abort();
}

unsigned count_waiting(unsigned first, unsigned count, Wait wait) {
  return std::count_if(fibers + first, fibers + first + count, [=](const Fiber& fiber) { return fiber.wait == wait; });
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random_order);
  return order;
}

void run_warp(unsigned first) {
  const std::vector<unsigned> lanes = shuffled(kWarp);
  unsigned shuffling;
  do {
    for (unsigned lane : lanes) resume(first + lane);
    shuffling = count_waiting(first, kWarp, Wait::shuffle);
    require(shuffling % kWarp == 0, "only some lanes of a warp reached a shuffle");
  } while (shuffling);
}

}  // namespace

void __syncthreads() { wait_for(Wait::barrier); }

int __shfl_xor_sync(unsigned, int value, int distance) {
  const unsigned turn = fibers[threadIdx.x].shuffles++ % 2;
  fibers[threadIdx.x].offered[turn] = value;
  wait_for(Wait::shuffle);
  return fibers[threadIdx.x ^ distance].offered[turn];
}

// Appends the kernel's offset in its library to the file that FASTSVDD_TEST_LAUNCH_LOG names, if that is set.
void note_launch(const void* kernel) {
  static const char* path = std::getenv("FASTSVDD_TEST_LAUNCH_LOG");
  if (Dl_info library; path && dladdr(kernel, &library)) {
    const auto offset = static_cast<const char*>(kernel) - static_cast<const char*>(library.dli_fbase);
    std::ofstream(path, std::ios::app) << std::hex << offset << '\n';
  }
}

void run_grid(dim3 blocks, dim3 threads, const std::function<void()>& kernel) {
  static std::mutex one_grid;
  const std::lock_guard lock(one_grid);
  require(threads.x > 0 && threads.x <= kMostThreads && threads.x % kWarp == 0, "a block must hold whole warps");
  running = &kernel, gridDim = blocks, blockDim = threads;
  for (unsigned block : shuffled(blocks.x)) {
    blockIdx.x = block;
    unsigned waiting;
    do {
      for (unsigned warp : shuffled(threads.x / kWarp)) run_warp(warp * kWarp);
      waiting = count_waiting(0, threads.x, Wait::barrier);
      require(waiting % threads.x == 0, "only some threads of a block reached a barrier");
    } while (waiting);
  }
}
