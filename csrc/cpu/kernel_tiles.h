// Turns tiles of kernel arguments into sums, logarithms of sums or a matrix, while they are in cache.
#pragma once

#include <deque>

#include "cpu/kernel_pairs.h"
#include "cpu/totals.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

template <typename Pairs>
class KernelTiles {
 public:
  using T = typename Pairs::Real;

  KernelTiles(const Table& table, Selection support, KernelFunction function, const double* origin)
      : pairs_(table, support, function, origin), function_(function), count_(support.count) {}

  // The support's number of rows, padded to whole panels. Weights have this length.
  int64_t padded() const { return round_up(count_, kWidth); }

  // sums[i] = Σⱼ weights[j] k(queryᵢ, supportⱼ).
  void sum(const Table& table, Selection queries, const T* weights, double* sums, Context context) const {
    with_function([&](auto value) {
      sweep<WideTotal<T>>(
          table, queries, context,
          [=](WideTotal<T>& total, int64_t, int64_t first, T* arguments) {
            Vector<T> part{};
#pragma GCC unroll 4
            for (int at = 0; at < kWidth; at += kLanes<T>)
              part += value(load(arguments + at)) * load(weights + first + at);
            total.add(part);
          },
          [=](const WideTotal<T>& total, int64_t query) { sums[query] = total.sum(); });
    });
  }

  // The natural logarithm of a Gaussian kernel's sum, given log₂ of the weights.
  void log_sum(const Table& table, Selection queries, const T* log_weights, Exclusions excluded, double* results,
               Context context) const {
    sweep<LogTotal<T>>(
        table, queries, context,
        [=](LogTotal<T>& total, int64_t query, int64_t first, T* arguments) {
          for (int64_t at = 0; at < excluded.columns; at += 2) {
            const int64_t end = std::min(excluded[query][at + 1] - first, kWidth);
            for (int64_t row = std::max<int64_t>(excluded[query][at] - first, 0); row < end; ++row)
              arguments[row] = -INFINITY;
          }
          Vector<T> terms[kVectors];
#pragma GCC unroll 16
          for (int at = 0; at < kVectors; ++at) {
            terms[at] = load(arguments + at * kLanes<T>) + load(log_weights + first + at * kLanes<T>);
          }
          total.add_powers(terms);
        },
        [=](const LogTotal<T>& total, int64_t query) { results[query] = total.natural_log(); });
  }

  // `matrix` has a row for each query, of the padded length.
  void fill(const Table& table, Selection queries, Matrix<T> matrix, Context context) const {
    with_function([&](auto value) {
      sweep<char>(
          table, queries, context,
          [=](char, int64_t query, int64_t first, T* arguments) {
            for (int at = 0; at < kWidth; at += kLanes<T>)
              store(matrix[query] + first + at, value(load(arguments + at)));
          },
          [](char, int64_t) {});
    });
  }

 private:
  static constexpr int64_t kWidth = Panels<T>::kWidth, kVectors = kWidth / kLanes<T>;
  static constexpr int64_t kProductsPerThread = 1 << 21;

  // Calls body(value), where value(arguments) is the kernel. The Gaussian gets a loop of its own, without branches.
  void with_function(auto body) const {
    if (function_.kind == KernelFunction::kGaussian) {
      body([](Vector<T> argument) __attribute__((always_inline)) { return VectorMath<T>::exp2(argument); });
    } else {
      body([function = function_](Vector<T> argument) { return function.template value<VectorMath<T>, T>(argument); });
    }
  }

  // For each query, calls step(state, query, first, arguments) on every panel in order, and then finish(state, query).
  template <typename State, typename Step, typename Finish>
  void sweep(const Table& table, Selection queries, Context context, Step step, Finish finish) const {
    if (queries.count == 0) return;
    const int threads = threads_for(queries.count * padded() * (pairs_.depth() + 16), kProductsPerThread, context);
    const int64_t height = even_tile(queries.count, kQueriesAtOnce, kTileRows, threads);
    std::deque<typename Pairs::Tile> tiles;
    for (int thread = 0; thread < threads; ++thread) tiles.emplace_back(pairs_, height);
    PaddedMatrix<T> scratch(threads * height, kWidth);
    parallel_tiles(queries.count, height, threads, [&](Range part, int thread) {
      [[maybe_unused]] FlushSubnormals flush;
      const Matrix<T> arguments = scratch.view().row_range(thread * height, (thread + 1) * height);
      const int64_t count = part.end - part.begin;
      const Step own_step = step;  // A copy that nothing else can reach stays in registers.
      State states[kQueriesAtOnce]{};
      tiles[thread].load(table, queries, part);
      for (int64_t first = 0; first < count_; first += kWidth) {
        tiles[thread].arguments(first, arguments);
        for (int64_t at = 0; at < count; ++at) {
          if (count_ - first < kWidth) std::fill(arguments[at] + (count_ - first), arguments[at] + kWidth, T(0));
          own_step(states[at], part.begin + at, first, arguments[at]);
        }
      }
      for (int64_t at = 0; at < count; ++at) finish(states[at], part.begin + at);
    });
  }

  Pairs pairs_;
  KernelFunction function_;
  int64_t count_;
};

// Calls body(std::type_identity<KernelTiles<Pairs>>) with the pairs that suit the table.
template <typename Body>
auto with_tiles(const Table& table, KernelFunction function, Precision precision, Body body) {
  if (function.kind == KernelFunction::kPrecomputed) return body(std::type_identity<KernelTiles<PrecomputedPairs>>{});
  if (std::holds_alternative<SparseMatrix>(table)) return body(std::type_identity<KernelTiles<SparsePairs>>{});
  if (precision == Precision::float32) return body(std::type_identity<KernelTiles<DensePairs<float>>>{});
  return body(std::type_identity<KernelTiles<DensePairs<double>>>{});
}

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
