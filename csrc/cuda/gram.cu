// The solver's two steps on a GPU: sums over tiles, and SMO on a working set in one block.
#include "cuda/kernel.h"
#include "cuda/memory.cuh"
#include "cuda/reduce.cuh"

namespace fastsvdd::cuda {
namespace {

constexpr int kMostThreads = 512;

struct Candidate {
  double value;
  int64_t row;
};

struct Better {
  __device__ Candidate operator()(Candidate a, Candidate b) const {
    return a.value > b.value || (a.value == b.value && a.row < b.row) ? a : b;
  }
};

// The step of core/smo_step.h. A thread owns every blockDim.x-th row. `gradient` starts as the set's, and is scratch.
template <typename T>
__global__ void __launch_bounds__(kMostThreads)
    optimise_in_block(Matrix<const T> kernel, WorkingSet set, double* gradient, int64_t* steps_taken) {
  __shared__ double step;
  const Better better;
  const Candidate none{-INFINITY, 0};
  int64_t steps = 0;
  for (; steps < set.most_steps; ++steps) {
    Candidate lowest = none, highest = none, best = none;
    for (int64_t row = threadIdx.x; row < set.size; row += blockDim.x) {
      if (set.alpha[row] < set.upper[row]) lowest = better(lowest, {-gradient[row], row});
      if (set.alpha[row] > 0) highest = better(highest, {gradient[row], row});
    }
    lowest = reduce_block(lowest, better);
    if (!(reduce_block(highest, better).value + lowest.value > set.tolerance)) break;

    const int64_t rising = lowest.row;
    const auto curvature = [&](int64_t row) {
      return pair_curvature(kernel[rising][rising], kernel[row][row], kernel[rising][row], T(set.least_curvature));
    };
    for (int64_t row = threadIdx.x; row < set.size; row += blockDim.x) {
      if (set.alpha[row] > 0) best = better(best, {pair_gain(T(gradient[row] + lowest.value), curvature(row)), row});
    }
    best = reduce_block(best, better);
    if (!(best.value > 0)) break;

    const int64_t falling = best.row;
    if (threadIdx.x == 0) {
      const double wanted = (gradient[falling] + lowest.value) / curvature(falling);
      step = move_weight(wanted, set.alpha[rising], set.upper[rising], set.alpha[falling]);
    }
    __syncthreads();
    for (int64_t row = threadIdx.x; row < set.size; row += blockDim.x) {
      gradient[row] += step * (kernel[rising][row] - kernel[falling][row]);
    }
  }
  if (threadIdx.x == 0) *steps_taken = steps;
}

class DeviceGram final : public Gram {
 public:
  DeviceGram(const Table& rows, KernelFunction function, const double* origin, Context context)
      : count_(rows_of(rows)), columns_(columns_of(rows)), function_(function), context_(context) {
    if (const auto* singles = std::get_if<Matrix<const float>>(&rows)) {
      upload(*singles, origin);
    } else {
      upload(std::get<Matrix<const double>>(rows), origin);
    }
    if (function.kind == KernelFunction::kGaussian) function_.gamma = std::numbers::ln2;  // On the coordinates.
  }

  void multiply(Selection rows, Selection columns, const double* weights, Precision precision, double* sums) override {
    parcel_.open(2 * columns.count + rows.count);
    const Selection support{parcel_.put(columns.index, columns.count), columns.count};
    const double* weights_there = parcel_.put(weights, columns.count);
    parcel_.send();
    double* sums_there = parcel_.room_for<double>(rows.count);
    with_coordinates(precision, [&]<typename T>(Matrix<const T> all) {
      Kernels<T>::sum({{all, on_device(rows)}, {all, support}}, weights_there, function_, sums_there, context_);
    });
    parcel_.fetch(sums_there);
    parcel_.take(sums_there, rows.count, sums);
  }

  int64_t optimise(Selection rows, WorkingSet set, Precision precision) override {
    parcel_.open(4 * set.size + 1);
    const Selection chosen{parcel_.put(rows.index, set.size), set.size};
    double* gradient = parcel_.put(set.gradient, set.size);
    WorkingSet there = set;
    there.gradient = gradient;
    there.upper = parcel_.put(set.upper, set.size);
    there.alpha = parcel_.put(set.alpha, set.size);
    parcel_.send();
    int64_t* steps_there = parcel_.room_for<int64_t>(1);
    with_coordinates(precision, [&]<typename T>(Matrix<const T> all) {
      T* matrix = reinterpret_cast<T*>(matrix_.with_room_for(set.size * set.size));
      Kernels<T>::fill({all, chosen}, function_, matrix, context_);
      const int threads = std::min<int64_t>(kMostThreads, round_up(divide_up(set.size, 4), kWarp));
      launch(optimise_in_block<T>, 1, threads, context_, Matrix<const T>{matrix, set.size, set.size}, there, gradient,
             steps_there);
    });
    int64_t steps = 0;
    parcel_.fetch(there.alpha);
    parcel_.take(there.alpha, set.size, set.alpha);
    parcel_.take(steps_there, 1, &steps);
    return steps;
  }

  int64_t entries_between_polls() const override { return (int64_t{1} << 40) / (columns_ + 16); }

 private:
  // A piece at a time, so that the raw rows need no room of their own.
  template <typename From>
  void upload(Matrix<const From> rows, const double* host_origin) {
    const int64_t piece = 1 + (1 << 24) / columns_;
    Buffer<From> raw(context_);
    Buffer<double> point(context_);
    const double* origin = point.upload(host_origin, columns_);
    singles_.with_room_for(count_ * columns_), doubles_.with_room_for(count_ * columns_);
    for (int64_t first = 0; first < count_; first += piece) {
      const int64_t count = std::min(piece, count_ - first);
      const Table part = Matrix<const From>{raw.upload(rows[first], count * columns_), count, columns_};
      Kernels<float>::coordinates(part, function_, origin, singles_.data() + first * columns_, context_);
      Kernels<double>::coordinates(part, function_, origin, doubles_.data() + first * columns_, context_);
    }
    wait_for(context_);  // Before the buffers are freed.
  }

  template <typename Body>
  void with_coordinates(Precision precision, Body body) {
    if (precision == Precision::float32) return body(Matrix<const float>{singles_.data(), count_, columns_});
    body(Matrix<const double>{doubles_.data(), count_, columns_});
  }

  // Round after round updates the same rows, so their index stays on the device until it changes.
  Selection on_device(Selection rows) {
    if (!std::equal(rows.index, rows.index + rows.count, last_rows_.begin(), last_rows_.end())) {
      last_rows_.assign(rows.index, rows.index + rows.count);
      rows_.upload(rows.index, rows.count);
    }
    return {rows_.data(), rows.count};
  }

  int64_t count_, columns_;
  KernelFunction function_;
  Context context_;
  Buffer<float> singles_{context_};
  Buffer<double> doubles_{context_}, matrix_{context_};
  Buffer<int64_t> rows_{context_};
  std::vector<int64_t> last_rows_;
  Parcel parcel_{context_};
};

}  // namespace

std::unique_ptr<Gram> make_gram(const Table& rows, KernelFunction function, const double* origin, Context context) {
  return std::make_unique<DeviceGram>(rows, function, origin, context);
}

}  // namespace fastsvdd::cuda
