// Loops over a team of threads. Nothing may throw inside a parallel region.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/context.h"
#include "core/threads.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// How many threads `work` is worth if each must get at least `least` of it. Small work stays on one thread: waking
// another costs microseconds on an idle machine, and milliseconds on a busy one.
inline int threads_for(int64_t work, int64_t least, Context context) {
  return static_cast<int>(std::clamp<int64_t>(work / least, 1, context.threads));
}

// A size for `parallel_tiles` that gives every thread as many tiles. It is at most `largest`, a multiple of `unit`.
inline int64_t even_tile(int64_t size, int64_t largest, int64_t unit, int threads) {
  return std::min(size, round_up(divide_up(size, round_up(divide_up(size, largest), threads)), unit));
}

struct Range {
  int64_t begin, end;
};

// One thread's place among those that run a parallel region.
struct Worker {
  int index, count;

  // This thread's part of [0, size), cut at multiples of `unit`.
  Range share(int64_t size, int64_t unit = 1) const {
    const int64_t units = divide_up(size, unit);
    return {std::min(size, units * index / count * unit), std::min(size, units * (index + 1) / count * unit)};
  }
};

// When other programs want the cores, a region waits milliseconds for a thread that is not running. If one thread would
// have been quicker, the next regions use one for a while. No result depends on the number of threads.
// Beside a second job on two cores, a fit takes twice its time alone with this, and up to 5.5 times without it.
class Crowding {
 public:
  using Clock = std::chrono::steady_clock;

  static bool is_crowded(Clock::time_point now) { return now < alone_until_.load(std::memory_order_relaxed); }

  static void report(Clock::time_point start, Clock::duration own_work, int threads) {
    using std::chrono::milliseconds;
    const Clock::time_point now = Clock::now();
    const Clock::duration lost = now - start - own_work * threads;
    if (lost < milliseconds(1)) return;
    alone_until_.store(now + std::min<Clock::duration>(8 * lost, milliseconds(40)), std::memory_order_relaxed);
  }

 private:
  static inline std::atomic<Clock::time_point> alone_until_;
};

// Calls body(worker) on at most `threads` threads.
template <typename Body>
void parallel(int threads, Body body) {
  using Clock = Crowding::Clock;
  Clock::time_point start;
  if (threads <= 1 || Crowding::is_crowded(start = Clock::now())) return body(Worker{0, 1});
  Clock::duration own_work{};
  run_team(threads, [&](int index, int count) {
    const Clock::time_point begin = Clock::now();
    body(Worker{index, count});
    if (index == 0) own_work = Clock::now() - begin;
  });
  Crowding::report(start, own_work, threads);
}

// Calls body(begin, end) on parts of [0, size).
template <typename Body>
void parallel_for(int64_t size, int threads, Body body) {
  parallel(threads, [&](Worker worker) {
    const Range part = worker.share(size);
    body(part.begin, part.end);
  });
}

// Calls body(range, thread) on tiles of [0, size). Threads take the next tile when they are free, so that one which
// shares its core with another process holds nobody up.
template <typename Body>
void parallel_tiles(int64_t size, int64_t tile, int threads, Body body) {
  std::atomic<int64_t> next = 0;
  parallel(threads, [&](Worker worker) {
    for (int64_t begin; (begin = next.fetch_add(tile, std::memory_order_relaxed)) < size;) {
      body(Range{begin, std::min(begin + tile, size)}, worker.index);
    }
  });
}

// A barrier for phases that last microseconds. OpenMP's spins for milliseconds, which starves the very thread that it
// waits for when another process wants the cores. This one soon offers its core to others.
class Barrier {
 public:
  void wait(Worker worker) {
    if (worker.count == 1) return;
    const unsigned round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == worker.count) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    for (int64_t spins = 0; round_.load(std::memory_order_acquire) == round; ++spins) {
      if (spins > kSpins) std::this_thread::yield();
    }
  }

 private:
  static constexpr int64_t kSpins = 20'000;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<unsigned> round_ = 0;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
