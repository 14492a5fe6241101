// The arguments of all pairs of a query and a support row, a tile at a time, and their reduction for each query.
//
// A block takes 128 queries past the support, 64 rows at a time, and each thread keeps 8 × 4 arguments in registers.
#pragma once

#include <algorithm>

#include "cuda/device.h"
#include "cuda/kernel.h"
#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"

namespace fastsvdd::cuda {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;  // A block's threads form a square: queries down, support across.
constexpr int kOwnQueries = 8, kOwnSupport = 4, kDepth = 8;
constexpr int kQueries = kSide * kOwnQueries, kSupport = kSide * kOwnSupport;

// Two blocks on a multiprocessor leave each thread 128 registers, which is too few for float64.
template <typename T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : 1;

// What a pair's argument is: −‖x − y‖² from differences, which never cancel, or ⟨x, y⟩.
enum class Argument { distance, product };

__device__ int own_top() { return threadIdx.x / kSide * kOwnQueries; }
__device__ int own_left() { return threadIdx.x % kSide * kOwnSupport; }

// Copies kDepth columns of `count` points to shared memory, transposed. Whatever lies outside the matrix is 0.
template <int count, typename T>
__device__ void stage(const Points<T>& points, int64_t first, int64_t left, T (*to)[count + 4]) {
  FASTSVDD_UNROLL
  for (int turn = 0; turn < count * kDepth / kThreads; ++turn) {
    const int at = turn * kThreads + threadIdx.x;
    const int64_t row = first + at / kDepth, column = left + at % kDepth;
    const bool inside = row < points.rows.count && column < points.coordinates.columns;
    to[at % kDepth][at / kDepth] = inside ? points.coordinates[points.rows[row]][column] : T(0);
  }
}

// Adds this thread's share of the tile whose first query is `top`, and whose first support row is `left`.
template <Argument argument, typename T>
__device__ void add_tile(const Pairs<T>& pairs, int64_t top, int64_t left, T (&sums)[kOwnQueries][kOwnSupport]) {
  alignas(16) __shared__ T queries[kDepth][kQueries + 4];
  alignas(16) __shared__ T support[kDepth][kSupport + 4];
  for (int64_t column = 0; column < pairs.queries.coordinates.columns; column += kDepth) {
    __syncthreads();  // The last columns have been read.
    stage<kQueries>(pairs.queries, top, column, queries);
    stage<kSupport>(pairs.support, left, column, support);
    __syncthreads();  // These are written.
    FASTSVDD_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      FASTSVDD_UNROLL
      for (int i = 0; i < kOwnQueries; ++i) {
        FASTSVDD_UNROLL
        for (int j = 0; j < kOwnSupport; ++j) {
          const T x = queries[depth][own_top() + i], y = support[depth][own_left() + j], difference = x - y;
          sums[i][j] += argument == Argument::distance ? -difference * difference : x * y;
        }
      }
    }
  }
}

// Sets to −∞ the arguments that a query leaves out, and those beyond the support's `count` rows.
template <typename T>
__device__ void leave_out(const Exclusions& excluded, int64_t count, int64_t query, int64_t first,
                          T (&arguments)[kOwnSupport]) {
  const auto clear = [&](int64_t begin, int64_t end) {
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j)
      arguments[j] = begin <= first + j && first + j < end ? T(-INFINITY) : arguments[j];
  };
  if (first + kOwnSupport > count) clear(count, count + kSupport);
  if (query >= excluded.rows) return;
  for (int64_t at = 0; at < excluded.columns; at += 2) clear(excluded[query][at], excluded[query][at + 1]);
}

// The support is cut into segments, by its size alone, and their results are combined in order. A few queries get a
// block for each segment, so that they fill the card. Many queries fill it anyway, and a block then takes every
// segment. A query's bits are the same either way.
struct Split {
  int64_t segment_rows;
  int ways;             // Blocks for each kQueries queries: 1, or the number of segments.
  int64_t first_query;  // Of this launch.
};

// A Reduction has these members:
//   Running, start()                        a thread's state for one query, and its first value;
//   take(running, query, first, arguments)  adds the support rows from `first` on;
//   Part, part(running), operator()(a, b)   what threads and segments combine, and how;
//   finish(query, part)                     writes the result.
template <Argument argument, typename T, typename Reduction, typename Part = typename Reduction::Part>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    reduce_tiles(Pairs<T> pairs, Reduction reduction, Split split, Part* parts) {
  __shared__ Part totals[kQueries];
  const int64_t top = split.first_query + int64_t{blockIdx.x / split.ways} * kQueries;
  const int64_t count = pairs.support.rows.count, start = blockIdx.x % split.ways * split.segment_rows;
  for (int64_t begin = start; begin == start || begin < count; begin += split.ways * split.segment_rows) {
    typename Reduction::Running running[kOwnQueries];
    FASTSVDD_UNROLL
    for (int i = 0; i < kOwnQueries; ++i) running[i] = reduction.start();
    for (int64_t left = begin; left < count && left < begin + split.segment_rows; left += kSupport) {
      T arguments[kOwnQueries][kOwnSupport] = {};
      add_tile<argument>(pairs, top, left, arguments);
      FASTSVDD_UNROLL
      for (int i = 0; i < kOwnQueries; ++i)
        reduction.take(running[i], top + own_top() + i, left + own_left(), arguments[i]);
    }
    FASTSVDD_UNROLL
    for (int i = 0; i < kOwnQueries; ++i) {
      const Part part = reduce_lanes(reduction.part(running[i]), kSide, reduction);
      if (own_left() == 0) totals[own_top() + i] = begin == start ? part : reduction(totals[own_top() + i], part);
    }
  }
  __syncthreads();  // Every total is written.
  if (threadIdx.x >= kQueries || top + threadIdx.x >= pairs.queries.rows.count) return;
  if (split.ways == 1) return reduction.finish(top + threadIdx.x, totals[threadIdx.x]);
  parts[blockIdx.x * kQueries + threadIdx.x] = totals[threadIdx.x];
}

template <typename Reduction, typename Part = typename Reduction::Part>
__global__ void combine_segments(Reduction reduction, Split split, int64_t queries, const Part* parts) {
  const int64_t query = split.first_query + thread_in_grid();
  if (query >= queries) return;
  const Part* own = parts + blockIdx.x * split.ways * kQueries + threadIdx.x;
  Part total = own[0];
  for (int way = 1; way < split.ways; ++way) total = reduction(total, own[way * kQueries]);
  reduction.finish(query, total);
}

template <Argument argument, typename T, typename Reduction>
void reduce_pairs(Pairs<T> pairs, Reduction reduction, Context context) {
  using Part = typename Reduction::Part;
  constexpr int64_t kMostSegments = 128, kShortestSegment = 4 * kSupport;
  constexpr int64_t kBlocksInScratch = kScratchBytes / (kQueries * sizeof(Part));
  static_assert(kBlocksInScratch >= kMostSegments);

  const int64_t queries = pairs.queries.rows.count, count = pairs.support.rows.count;
  const int64_t bands = divide_up(queries, kQueries);
  Split split{round_up(divide_up(count + 1, kMostSegments), kShortestSegment), 1, 0};
  if (bands < kResidentBlocks<T> * multiprocessors(context))
    split.ways = std::max<int>(1, divide_up(count, split.segment_rows));
  Part* parts = static_cast<Part*>(context.scratch);
  if (split.ways == 1) {
    return launch(reduce_tiles<argument, T, Reduction>, bands, kThreads, context, pairs, reduction, split, parts);
  }
  for (const int64_t most = kBlocksInScratch / split.ways; split.first_query < queries;
       split.first_query += most * kQueries) {
    const int64_t now = std::min(most, divide_up(queries - split.first_query, kQueries));
    launch(reduce_tiles<argument, T, Reduction>, now * split.ways, kThreads, context, pairs, reduction, split, parts);
    launch(combine_segments<Reduction>, now, kQueries, context, reduction, split, queries, parts);
  }
}

}  // namespace
}  // namespace fastsvdd::cuda
