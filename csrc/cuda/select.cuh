// Radix selection on the device. Each pass counts the next 11 bits of the values that share the bits found so far.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"

namespace fastsvdd::cuda {
namespace {

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kSelectThreads = 256;

using Count = unsigned long long;

struct SelectionState {
  Count bins[kBins];
  Count prefix, passed;  // The answer's leading bits, and how many values lie above all that have them.
  int any_nan;
};

template <typename T>
using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <typename T>
constexpr Key<T> kSignBit = Key<T>{1} << (8 * sizeof(T) - 1);

// Flips bits so that larger values have smaller keys. It is its own inverse.
template <typename T>
__device__ Key<T> descending(Key<T> bits) {
  return bits & kSignBit<T> ? bits : ~bits & ~kSignBit<T>;
}

// The digit is the bits from `low` up to `high`.
template <typename T>
__global__ void count_digits(const T* values, int64_t count, int high, int low, SelectionState* state) {
  __shared__ unsigned bins[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += kSelectThreads) bins[bin] = 0;
  __syncthreads();
  const Key<T> prefix = static_cast<Key<T>>(state->prefix);
  for (int64_t at = thread_in_grid(); at < count; at += threads_in_grid()) {
    const T value = values[at];
    if (value != value) atomicOr(&state->any_nan, 1);
    Key<T> key;
    memcpy(&key, &value, sizeof key);
    const Key<T> digit = (descending<T>(key) ^ prefix) >> low;
    if (digit >> (high - low) == 0) atomicAdd(&bins[digit], 1u);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kSelectThreads) {
    if (bins[bin]) atomicAdd(&state->bins[bin], Count{bins[bin]});
  }
}

// Finds the bin that holds the rank, and clears the bins. After the last digit it writes the result.
template <typename T>
__global__ void choose_digit(int64_t rank, int low, bool zero, SelectionState* state, T* result) {
  constexpr int each = kBins / kSelectThreads;
  __shared__ Count totals[kSelectThreads];
  Count own[each], total = 0, before = state->passed;
  for (int at = 0; at < each; ++at) {
    total += own[at] = state->bins[threadIdx.x * each + at];
    state->bins[threadIdx.x * each + at] = 0;
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  for (int at = 0; at < each; before += own[at++]) {
    if (before > Count(rank) || before + own[at] <= Count(rank)) continue;
    state->passed = before, state->prefix |= Count(threadIdx.x * each + at) << low;
    if (low > 0) continue;
    const Key<T> bits = descending<T>(static_cast<Key<T>>(state->prefix));
    memcpy(result, &bits, sizeof bits);
    if (state->any_nan || zero) *result = state->any_nan ? T(NAN) : T(0);
  }
}

// Writes the value with `rank` others before it in descending order, 0 if there is none, or NaN if any value is NaN.
template <typename T>
void select_largest(const T* values, int64_t count, int64_t rank, SelectionState* state, T* result, Context context) {
  const OnDevice device(context);
  check(cudaMemsetAsync(state, 0, sizeof *state, stream_of(context)));
  const int64_t blocks = std::min<int64_t>(divide_up(count, 16 * kSelectThreads), 1024);
  for (int high = 8 * sizeof(T); high > 0; high -= kDigitBits) {
    const int low = std::max(high - kDigitBits, 0);
    launch(count_digits<T>, blocks, kSelectThreads, context, values, count, high, low, state);
    launch(choose_digit<T>, 1, kSelectThreads, context, std::min(rank, count - 1), low, rank == count, state, result);
  }
}

}  // namespace
}  // namespace fastsvdd::cuda
