// Exact selection in about one pass. Two order statistics of a sample bracket the answer; a vector pass counts the
// values beyond the bracket and keeps the few inside it; the search goes on among those.
#include "cpu/select.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kSmallestSampled = 1024;
constexpr int64_t kValuesPerThread = 1 << 18;
constexpr int kWord = 64;

template <typename T>
struct Bracket {
  T high, low;
};

// Ties at either end are counted and not kept, so many equal values cost no memory.
template <typename T>
struct Census {
  int64_t above_high = 0, from_high = 0, from_low = 0;  // Values > high, ≥ high and ≥ low.
  bool nan = false;
  bool overflowed = false;
  std::vector<T> inside;  // Values strictly between, up to the capacity that was reserved.
};

template <typename T>
Bracket<T> bracket_from_sample(const T* values, int64_t count, int64_t rank) {
  const auto size = static_cast<int64_t>(std::pow(count, 2.0 / 3) / 3);
  const int64_t spacing = count / size;
  std::minstd_rand jitter;  // Fixed positions would resonate with periodic data.
  std::vector<T> sample(size);
  for (int64_t i = 0; i < size; ++i) sample[i] = values[i * spacing + static_cast<uint32_t>(jitter()) % spacing];

  const double share = static_cast<double>(rank) / count;
  const double margin = 4 * std::sqrt(size * share * (1 - share)) + 3;  // Four binomial standard deviations.
  const auto first = static_cast<int64_t>(share * size - margin), last = static_cast<int64_t>(share * size + margin);
  constexpr T infinity = std::numeric_limits<T>::infinity();
  const T low = last < size ? Select<kIsa, T>::largest_in_place(sample.data(), size, last) : -infinity;
  const T high = first > 0 ? Select<kIsa, T>::largest_in_place(sample.data(), std::min(last, size), first) : infinity;
  return {high, low};
}

template <typename T>
void take_census(const T* values, int64_t count, Bracket<T> bracket, Census<T>& result) {
  Census<T> census = std::move(result);
  const auto keep = [&](T value) {
    if (census.inside.size() < census.inside.capacity()) return census.inside.push_back(value);
    census.overflowed = true;
  };
  int64_t at = 0;
  for (; at + kWord <= count; at += kWord) {
    uint64_t above_high = 0, from_high = 0, above_low = 0, from_low = 0, nan = 0;
#pragma GCC unroll 8
    for (int lane = 0; lane < kWord; lane += kLanes<T>) {
      const Vector<T> vector = load(values + at + lane);
      above_high |= lane_bits<T>(vector > bracket.high) << lane;
      from_high |= lane_bits<T>(vector >= bracket.high) << lane;
      above_low |= lane_bits<T>(vector > bracket.low) << lane;
      from_low |= lane_bits<T>(vector >= bracket.low) << lane;
      nan |= lane_bits<T>(vector != vector);
    }
    census.above_high += std::popcount(above_high);
    census.from_high += std::popcount(from_high);
    census.from_low += std::popcount(from_low);
    census.nan |= nan != 0;
    for (uint64_t inside = above_low & ~from_high; inside; inside &= inside - 1) {
      keep(values[at + std::countr_zero(inside)]);
    }
  }
  for (; at < count; ++at) {
    const T value = values[at];
    census.above_high += value > bracket.high;
    census.from_high += value >= bracket.high;
    census.from_low += value >= bracket.low;
    census.nan |= value != value;
    if (value > bracket.low && value < bracket.high) keep(value);
  }
  result = std::move(census);
}

template <typename T>
Census<T> parallel_census(const T* values, int64_t count, Bracket<T> bracket, Context context) {
  std::vector<Census<T>> parts(threads_for(count, kValuesPerThread, context));
  // Room for several times what the bracket should hold, in case the values are sorted and one thread meets them all.
  for (Census<T>& part : parts) part.inside.reserve(std::min<int64_t>(count / 2, 16 * std::pow(count, 2.0 / 3)));
  parallel(parts.size(), [&](Worker worker) {
    const auto [begin, end] = worker.share(count, kWord);
    take_census(values + begin, end - begin, bracket, parts[worker.index]);
  });
  Census<T> total = std::move(parts[0]);
  for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
    total.above_high += part->above_high;
    total.from_high += part->from_high;
    total.from_low += part->from_low;
    total.nan |= part->nan;
    total.overflowed |= part->overflowed;
    total.inside.insert(total.inside.end(), part->inside.begin(), part->inside.end());
  }
  return total;
}

}  // namespace

template <Isa isa, typename T>
T Select<isa, T>::largest_in_place(T* values, int64_t count, int64_t rank) {
  if (std::any_of(values, values + count, [](T value) { return value != value; })) {
    return std::numeric_limits<T>::quiet_NaN();
  }
  std::nth_element(values, values + rank, values + count, std::greater<T>());
  return values[rank];
}

template <Isa isa, typename T>
T Select<isa, T>::largest(const T* values, int64_t count, int64_t rank, Context context) {
  if (count >= kSmallestSampled) {
    const Bracket<T> bracket = bracket_from_sample(values, count, rank);
    const Census<T> census = parallel_census(values, count, bracket, context);
    if (census.nan) return std::numeric_limits<T>::quiet_NaN();
    if (census.above_high <= rank && rank < census.from_low && !census.overflowed) {
      const int64_t inside = census.inside.size();
      if (rank < census.from_high) return bracket.high;
      if (rank >= census.from_high + inside) return bracket.low;
      return largest(census.inside.data(), inside, rank - census.from_high, context);
    }
  }
  // Few values, or a sample that misled.
  std::vector<T> copy(values, values + count);
  return largest_in_place(copy.data(), count, rank);
}

template struct Select<kIsa, float>;
template struct Select<kIsa, double>;

}  // namespace fastsvdd::cpu
