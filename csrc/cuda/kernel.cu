// Kernel values a tile at a time. A block takes 128 queries past all support rows, 64 at a time, and each thread keeps
// 8 × 4 arguments in registers. The Gaussian's come from direct differences, which never cancel.
#include <algorithm>

#include "cuda/kernel.h"
#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"

namespace fastsvdd::cuda {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;  // A block's threads form a square: queries down, support across.
constexpr int kOwnQueries = 8, kOwnSupport = 4, kDepth = 8;
constexpr int kQueries = kSide * kOwnQueries, kSupport = kSide * kOwnSupport;

struct DeviceMath {
  static __device__ float exp2(float x) { return ::exp2f(x); }
  static __device__ double exp2(double x) { return ::exp2(x); }
  static __device__ float log2(float x) { return ::log2f(x); }
  static __device__ double log2(double x) { return ::log2(x); }
  static __device__ float tanh(float x) { return ::tanhf(x); }
  static __device__ double tanh(double x) { return ::tanh(x); }
};

__device__ int64_t first_query() { return int64_t{blockIdx.x} * kQueries + threadIdx.x / kSide * kOwnQueries; }

// Copies kDepth columns of `count` points to shared memory, transposed. Whatever lies outside the matrix is 0.
template <int count, typename T>
__device__ void stage(Points<T> points, int64_t first, int64_t left, T (*to)[count + 4]) {
  for (int at = threadIdx.x; at < count * kDepth; at += kThreads) {
    const int64_t row = first + at / kDepth, column = left + at % kDepth;
    const bool inside = row < points.rows.count && column < points.coordinates.columns;
    to[at % kDepth][at / kDepth] = inside ? points.coordinates[points.rows[row]][column] : T(0);
  }
}

// Calls take(arguments, first) for each tile, where `first` is the first of this thread's support rows.
template <bool gaussian, typename T, typename Take>
__device__ void sweep(Points<T> queries, Points<T> support, Take take) {
  __shared__ T query_tile[kDepth][kQueries + 4], support_tile[kDepth][kSupport + 4];
  const int top = threadIdx.x / kSide * kOwnQueries, left = threadIdx.x % kSide * kOwnSupport;
  for (int64_t first = 0; first < support.rows.count; first += kSupport) {
    T arguments[kOwnQueries][kOwnSupport] = {};
    for (int64_t column = 0; column < queries.coordinates.columns; column += kDepth) {
      __syncthreads();
      stage<kQueries>(queries, int64_t{blockIdx.x} * kQueries, column, query_tile);
      stage<kSupport>(support, first, column, support_tile);
      __syncthreads();
      for (int depth = 0; depth < kDepth; ++depth) {
        for (int i = 0; i < kOwnQueries; ++i) {
          for (int j = 0; j < kOwnSupport; ++j) {
            const T x = query_tile[depth][top + i], y = support_tile[depth][left + j];
            arguments[i][j] += gaussian ? (x - y) * (y - x) : x * y;
          }
        }
      }
    }
    take(arguments, first + left);
  }
}

template <bool gaussian, typename T>
__device__ T value_of(KernelFunction function, T argument) {
  return gaussian ? DeviceMath::exp2(argument) : function.value<DeviceMath, T>(argument);
}

template <bool gaussian, typename T>
__global__ void __launch_bounds__(kThreads)
    sum_tiles(Points<T> queries, Points<T> support, const double* weights, KernelFunction function, double* results) {
  double totals[kOwnQueries] = {};
  sweep<gaussian>(queries, support, [&](T(&arguments)[kOwnQueries][kOwnSupport], int64_t first) {
    T own[kOwnSupport];
    for (int j = 0; j < kOwnSupport; ++j) own[j] = first + j < support.rows.count ? T(weights[first + j]) : T(0);
    for (int i = 0; i < kOwnQueries; ++i) {
      T part = 0;
      for (int j = 0; j < kOwnSupport; ++j) part += own[j] * value_of<gaussian>(function, arguments[i][j]);
      totals[i] += part;
    }
  });
  for (int i = 0; i < kOwnQueries; ++i) {
    const double total = reduce_lanes(totals[i], kSide, Plus{});
    if (threadIdx.x % kSide == 0 && first_query() + i < queries.rows.count) results[first_query() + i] = total;
  }
}

// total × 2^top.
struct Scaled {
  double total, top;

  __device__ Scaled operator+(Scaled other) const {
    const double highest = top > other.top ? top : other.top;
    return {total * ::exp2(top - highest) + other.total * ::exp2(other.top - highest), highest};
  }
};

__device__ bool is_excluded(Exclusions excluded, int64_t query, int64_t row) {
  for (int64_t at = 0; at < excluded.columns && query < excluded.rows; at += 2) {
    if (excluded[query][at] <= row && row < excluded[query][at + 1]) return true;
  }
  return false;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    log_sum_tiles(Points<T> queries, Points<T> support, const double* weights, Exclusions excluded, double* results) {
  double totals[kOwnQueries] = {};
  T tops[kOwnQueries];
  for (T& top : tops) top = sizeof(T) == 4 ? T(-3e38) : T(-1e308);
  sweep<true>(queries, support, [&](T(&terms)[kOwnQueries][kOwnSupport], int64_t first) {
    T own[kOwnSupport];
    for (int j = 0; j < kOwnSupport; ++j)
      own[j] = DeviceMath::log2(first + j < support.rows.count ? T(weights[first + j]) : T(0));
    for (int i = 0; i < kOwnQueries; ++i) {
      T top = tops[i], part = 0;
      for (int j = 0; j < kOwnSupport; ++j) {
        terms[i][j] = is_excluded(excluded, first_query() + i, first + j) ? T(-INFINITY) : terms[i][j] + own[j];
        top = terms[i][j] > top ? terms[i][j] : top;
      }
      for (int j = 0; j < kOwnSupport; ++j) part += DeviceMath::exp2(terms[i][j] - top);
      totals[i] = totals[i] * DeviceMath::exp2(tops[i] - top) + part;
      tops[i] = top;
    }
  });
  for (int i = 0; i < kOwnQueries; ++i) {
    const Scaled sum = reduce_lanes(Scaled{totals[i], tops[i]}, kSide, Plus{});
    if (threadIdx.x % kSide == 0 && first_query() + i < queries.rows.count) {
      results[first_query() + i] = sum.top * std::numbers::ln2 + ::log(sum.total);
    }
  }
}

template <bool gaussian, typename T>
__global__ void __launch_bounds__(kThreads) fill_tiles(Points<T> points, KernelFunction function, T* matrix) {
  const int64_t size = points.rows.count;
  sweep<gaussian>(points, points, [&](T(&arguments)[kOwnQueries][kOwnSupport], int64_t first) {
    for (int i = 0; i < kOwnQueries; ++i) {
      for (int j = 0; j < kOwnSupport; ++j) {
        const int64_t row = first_query() + i, column = first + j;
        if (row < size && column < size) matrix[row * size + column] = value_of<gaussian>(function, arguments[i][j]);
      }
    }
  });
}

template <typename From, typename T>
__global__ void convert(Matrix<const From> rows, KernelFunction function, const double* origin, T* to) {
  const double scale = function.coordinate_scale();
  for (int64_t at = thread_in_grid(); at < rows.rows * rows.columns; at += threads_in_grid()) {
    const bool gaussian = function.kind == KernelFunction::kGaussian;
    to[at] = gaussian ? gaussian_coordinate<T>(rows.data[at], origin[at % rows.columns], scale) : T(rows.data[at]);
  }
}

}  // namespace

template <typename T>
void Kernels<T>::coordinates(const Table& rows, KernelFunction function, const double* origin, T* to, Context context) {
  const int64_t blocks = std::min<int64_t>(divide_up(rows_of(rows) * columns_of(rows), 4 * kThreads), 1 << 14);
  if (const auto* singles = std::get_if<Matrix<const float>>(&rows)) {
    launch(convert<float, T>, blocks, kThreads, context, *singles, function, origin, to);
  } else {
    launch(convert<double, T>, blocks, kThreads, context, std::get<Matrix<const double>>(rows), function, origin, to);
  }
}

template <typename T>
void Kernels<T>::sum(Points<T> queries, Points<T> support, const double* weights, KernelFunction function,
                     double* results, Context context) {
  const auto kernel = function.kind == KernelFunction::kGaussian ? sum_tiles<true, T> : sum_tiles<false, T>;
  launch(kernel, divide_up(queries.rows.count, kQueries), kThreads, context, queries, support, weights, function,
         results);
}

template <typename T>
void Kernels<T>::log_sum(Points<T> queries, Points<T> support, const double* weights, Exclusions excluded,
                         double* results, Context context) {
  launch(log_sum_tiles<T>, divide_up(queries.rows.count, kQueries), kThreads, context, queries, support, weights,
         excluded, results);
}

template <typename T>
void Kernels<T>::fill(Points<T> points, KernelFunction function, T* matrix, Context context) {
  const auto kernel = function.kind == KernelFunction::kGaussian ? fill_tiles<true, T> : fill_tiles<false, T>;
  launch(kernel, divide_up(points.rows.count, kQueries), kThreads, context, points, function, matrix);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace fastsvdd::cuda
