// Sums of kernel values, their logarithms, and the kernel matrix of a working set.
#include "cuda/tiles.cuh"

namespace fastsvdd::cuda {
namespace {

struct DeviceMath {
  static __device__ float exp2(float x) { return ::exp2f(x); }
  static __device__ double exp2(double x) { return ::exp2(x); }
  static __device__ float log2(float x) { return ::log2f(x); }
  static __device__ double log2(double x) { return ::log2(x); }
  static __device__ float tanh(float x) { return ::tanhf(x); }
  static __device__ double tanh(double x) { return ::tanh(x); }
};

// A kernel's value as a function of its argument. The Gaussian gets code of its own, without branches.
template <typename T>
struct Gaussian {
  T factor;

  explicit Gaussian(KernelFunction function) : factor(function.gamma * std::numbers::log2e) {}
  __device__ T operator()(T argument) const { return DeviceMath::exp2(factor * argument); }
};

template <typename T>
struct OfProduct {
  KernelFunction function;

  __device__ T operator()(T argument) const { return function.value<DeviceMath, T>(argument); }
};

struct Weights {
  const double* values;
  int64_t count;

  template <typename T>
  __device__ T at(int64_t row) const {
    return row < count ? T(values[row]) : T(0);
  }
};

template <typename T, typename Value>
struct Sum {
  using Running = double;
  using Part = double;

  Value value;
  Weights weights;
  double* results;

  __device__ double start() const { return 0; }

  __device__ void take(double& total, int64_t, int64_t first, T (&arguments)[kOwnSupport]) const {
    T terms = 0;
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) terms += weights.at<T>(first + j) * value(arguments[j]);
    total += terms;
  }

  __device__ double part(double total) const { return total; }
  __device__ double operator()(double a, double b) const { return a + b; }
  __device__ void finish(int64_t query, double total) const { results[query] = total; }
};

// Terms are relative to the largest so far, so nothing underflows.
template <typename T>
struct LogSum {
  // total × 2^top.
  template <typename Top>
  struct Scaled {
    double total;
    Top top;
  };
  using Running = Scaled<T>;
  using Part = Scaled<double>;

  T factor;
  Weights weights;
  Exclusions excluded;
  double* results;

  __device__ Running start() const { return {0, sizeof(T) == 4 ? T(-3e38) : T(-1e308)}; }

  __device__ void take(Running& sum, int64_t query, int64_t first, T (&terms)[kOwnSupport]) const {
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) terms[j] = factor * terms[j] + DeviceMath::log2(weights.at<T>(first + j));
    leave_out(excluded, weights.count, query, first, terms);
    T top = sum.top, added = 0;
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) top = terms[j] > top ? terms[j] : top;
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) added += DeviceMath::exp2(terms[j] - top);
    sum = {sum.total * DeviceMath::exp2(sum.top - top) + added, top};
  }

  __device__ Part part(Running sum) const { return {sum.total, sum.top}; }

  __device__ Part operator()(Part a, Part b) const {
    const Part high = a.top < b.top ? b : a, low = a.top < b.top ? a : b;
    return {::fma(low.total, double{DeviceMath::exp2(T(low.top - high.top))}, high.total), high.top};
  }

  __device__ void finish(int64_t query, Part sum) const {
    results[query] = ::fma(sum.top, std::numbers::ln2, ::log(sum.total));
  }
};

// Each block writes one tile.
template <Argument argument, typename T, typename Value>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>) fill_tiles(Pairs<T> pairs, Value value, T* matrix) {
  const int64_t size = pairs.support.rows.count;
  const int across = divide_up(size, kSupport);
  const int64_t top = int64_t{blockIdx.x / across} * kQueries, left = int64_t{blockIdx.x % across} * kSupport;
  T arguments[kOwnQueries][kOwnSupport] = {};
  add_tile<argument>(pairs, top, left, arguments);
  FASTSVDD_UNROLL
  for (int i = 0; i < kOwnQueries; ++i) {
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) {
      const int64_t row = top + own_top() + i, column = left + own_left() + j;
      if (row < size && column < size) matrix[row * size + column] = value(arguments[i][j]);
    }
  }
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
void Kernels<T>::sum(Pairs<T> pairs, const double* weights, KernelFunction function, double* results, Context context) {
  const Weights all{weights, pairs.support.rows.count};
  if (function.kind != KernelFunction::kGaussian) {
    return reduce_pairs<Argument::product>(pairs, Sum<T, OfProduct<T>>{{function}, all, results}, context);
  }
  reduce_pairs<Argument::distance>(pairs, Sum<T, Gaussian<T>>{Gaussian<T>(function), all, results}, context);
}

template <typename T>
void Kernels<T>::log_sum(Pairs<T> pairs, const double* weights, KernelFunction function, Exclusions excluded,
                         double* results, Context context) {
  const LogSum<T> reduction{Gaussian<T>(function).factor, {weights, pairs.support.rows.count}, excluded, results};
  reduce_pairs<Argument::distance>(pairs, reduction, context);
}

template <typename T>
void Kernels<T>::fill(Points<T> points, KernelFunction function, T* matrix, Context context) {
  const int64_t blocks = divide_up(points.rows.count, kQueries) * divide_up(points.rows.count, kSupport);
  const Pairs<T> pairs{points, points};
  if (function.kind == KernelFunction::kGaussian) {
    launch(fill_tiles<Argument::distance, T, Gaussian<T>>, blocks, kThreads, context, pairs, Gaussian<T>(function),
           matrix);
  } else {
    launch(fill_tiles<Argument::product, T, OfProduct<T>>, blocks, kThreads, context, pairs, {function}, matrix);
  }
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace fastsvdd::cuda
