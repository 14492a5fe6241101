// Many steps of Deep SVDD on a small dense network, with everything in cache.
//
// Moving activations between cores costs as much as computing them. So the first hidden layer, which is usually the
// widest, is cut into slices of units. One thread keeps a slice's activations and its weights on both sides, and hands
// over only the slice's share of the next layer's sums. The later layers run by rows of the batch. The slices depend on
// the shapes alone, so no result depends on the number of threads.
#include "cpu/dense_trainer.h"

#include <span>

#include "core/adam.h"
#include "cpu/loss.h"
#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/product.h"
#include "cpu/select.h"

namespace fastsvdd::cpu {
namespace {

using Floats = Vector<float>;
using Losses = Loss<kIsa, float>;
// The fewest products of a forward pass that are worth a thread: in the slices, and in the later layers, where threads
// exchange much more.
constexpr int64_t kSlicedProductsPerThread = 1 << 15, kLaterProductsPerThread = 1 << 21;
constexpr int64_t kNarrowestSlice = 32;
constexpr int64_t kProductsPerSum = 96;  // A slice computes at least so many products for each sum that it hands over.

Matrix<float> part(Matrix<float> matrix, Range rows) { return matrix.row_range(rows.begin, rows.end); }

// A layer in the layout of the products: inputs × outputs, padded with zeros that stay zero.
struct Layer {
  TrainedLayer given;
  int64_t inputs, outputs;
  PaddedMatrix<float> weights, first_moment, second_moment;
  PaddedMatrix<float> backward_weights;  // The transpose.
  PaddedMatrix<float> output, gradient;  // For each row of the batch. The gradient is in the output before activation.

  Layer(const TrainedLayer& given, int64_t batch)
      : given(given),
        inputs(given.weights.columns),
        outputs(given.weights.rows),
        weights(inputs, outputs),
        first_moment(inputs, outputs),
        second_moment(inputs, outputs),
        backward_weights(outputs, inputs),
        output(batch, outputs),
        gradient(batch, outputs) {
    copy_transposed<float>(given.weights, weights.view());
    copy_transposed<float>(given.first_moment, first_moment.view());
    copy_transposed<float>(given.second_moment, second_moment.view());
    copy_rows<float>(given.weights, backward_weights.view());
  }

  void write_back() const {
    copy_transposed(weights.view().column_range(0, outputs), given.weights);
    copy_transposed(first_moment.view().column_range(0, outputs), given.first_moment);
    copy_transposed(second_moment.view().column_range(0, outputs), given.second_moment);
  }

  void forward(Matrix<float> input, Range rows, float slope) {
    product(as_is(part(input, rows)), weights.view(),
            [to = part(output.view(), rows), slope](int64_t row, int64_t column, Floats value) {
              store(to[row] + column, leaky_relu(value, slope));
            });
  }

  // From the gradient in this layer's output to that of the layer below.
  void backward(Matrix<float> upstream, Layer& below, Range rows, float slope) const {
    product(as_is(part(upstream, rows)), backward_weights.view(),
            [input = part(below.output.view(), rows), to = part(below.gradient.view(), rows), slope](
                int64_t row, int64_t column, Floats value) {
              store(to[row] + column, load(input[row] + column) > 0 ? value : value * slope);
            });
  }

  // The gradient and Adam, fused, for the weights on these inputs.
  void update(Matrix<float> input, Matrix<float> upstream, int64_t size, Range mine, AdamStep adam) {
    const auto step = [adam, weights = part(weights.view(), mine), firsts = first_moment[mine.begin],
                       seconds = second_moment[mine.begin]](int64_t row, int64_t column, Floats gradient)
                          __attribute__((always_inline)) {
                            const int64_t at = row * weights.stride + column;
                            Floats weight = load(weights.data + at);
                            Floats first = load(firsts + at), second = load(seconds + at);
                            adam.update(gradient, weight, first, second, [](Floats x) { return square_root(x); });
                            store(weights.data + at, weight);
                            store(firsts + at, first);
                            store(seconds + at, second);
                          };
    product(transposed(part(input, {0, size}).column_range(mine.begin, mine.end)), part(upstream, {0, size}), step);
  }

  void refresh_transpose(Range mine) {
    copy_transposed<float>(part(weights.view(), mine).column_range(0, outputs),
                           backward_weights.view().column_range(mine.begin, mine.end));
  }
};

// Some units of the first hidden layer. The second layer's output is their share of its sums.
struct Slice {
  Layer first, second;
};

std::vector<Slice> slices_of(const TrainedLayer& first, const TrainedLayer& second, int64_t batch) {
  const int64_t inputs = first.weights.columns, units = first.weights.rows, outputs = second.weights.rows;
  int64_t width = kNarrowestSlice;  // It stays narrow enough for two slices.
  while (width * (inputs + outputs) < kProductsPerSum * outputs && 2 * width < units) width *= 2;
  std::vector<Slice> slices;
  for (int64_t begin = 0; begin < units; begin += width) {
    const int64_t end = std::min(begin + width, units);
    const auto rows = [=](Matrix<float> matrix) { return matrix.row_range(begin, end); };
    const auto columns = [=](Matrix<float> matrix) { return matrix.column_range(begin, end); };
    slices.push_back({{{rows(first.weights), rows(first.first_moment), rows(first.second_moment)}, batch},
                      {{columns(second.weights), columns(second.first_moment), columns(second.second_moment)}, batch}});
  }
  return slices;
}

int64_t largest_batch(Batches batches) {
  int64_t largest = 0;
  for (int64_t step = 0; step < batches.steps; ++step) {
    largest = std::max(largest, batches.starts[step + 1] - batches.starts[step]);
  }
  return largest;
}

class Training {
 public:
  Training(const std::vector<TrainedLayer>& layers, Batches batches, TrainingSettings settings, Context context)
      : batches_(batches),
        settings_(settings),
        largest_(largest_batch(batches)),
        inputs_{{largest_, batches.rows.columns}, {largest_, batches.rows.columns}},
        distances_(largest_) {
    if (layers.size() > 1) slices_ = slices_of(layers[0], layers[1], largest_);
    int64_t sliced = 0, later = 0;
    for (size_t at = 0; at < layers.size(); ++at) {
      (at < 2 && !slices_.empty() ? sliced : later) += largest_ * layers[at].weights.rows * layers[at].weights.columns;
      if (at > 0 || slices_.empty()) later_.emplace_back(layers[at], largest_);
    }
    threads =
        std::max(std::min<int64_t>(threads_for(sliced, kSlicedProductsPerThread, context), slices_.size()),
                 std::min<int64_t>(threads_for(later, kLaterProductsPerThread, context), divide_up(largest_, 12)));
    scratch_.assign(threads, distances_);
  }

  int threads;

  void run(Worker worker, float* losses) {
    [[maybe_unused]] FlushSubnormals flush;
    const Range share = worker.share(slices_.size());
    const std::span<Slice> mine(slices_.data() + share.begin, slices_.data() + share.end);
    gather(0, worker);
    barrier_.wait(worker);
    for (int64_t step = 0; step < batches_.steps; ++step) {
      const int64_t size = batch_size(step);
      const Range all{0, size}, rows = rows_of(step, worker);
      const Matrix<float> input = inputs_[step % 2].view();
      prefetch(step + 1, worker);
      for (Slice& slice : mine) {
        slice.first.forward(input, all, settings_.slope);
        slice.second.forward(slice.first.output.view(), all, 1);
      }
      barrier_.wait(worker);

      forward(input, rows);
      measure(step, rows);
      gather(step + 1, worker);
      if (settings_.nu > 0) barrier_.wait(worker);  // The radius depends on every row.
      const float loss = differentiate(size, rows, scratch_[worker.index].data());
      for (size_t at = later_.size() - 1; at > 0; --at) {
        later_[at].backward(later_[at].gradient.view(), later_[at - 1], rows, settings_.slope);
      }
      barrier_.wait(worker);

      if (worker.index == 0) losses[step] = settings_.nu > 0 ? loss : Losses::mean(distances_.data(), size);
      const AdamStep adam(settings_.steps_taken + step + 1, settings_.learning_rate, settings_.weight_decay);
      for (Slice& slice : mine) update(slice, input, size, adam);
      update_later_layers(input, size, adam, worker);
    }
  }

  void write_back() const {
    for (const Slice& slice : slices_) slice.first.write_back(), slice.second.write_back();
    for (size_t at = !slices_.empty(); at < later_.size(); ++at) later_[at].write_back();
  }

 private:
  int64_t batch_size(int64_t step) const {
    return step < batches_.steps ? batches_.starts[step + 1] - batches_.starts[step] : 0;
  }
  Range rows_of(int64_t step, Worker worker) const { return worker.share(batch_size(step), 2); }
  int64_t source(int64_t step, int64_t row) const { return batches_.order[batches_.starts[step] + row]; }

  // Random rows of a large table are in no cache. GCC drops a call that only prefetches, unless it is inlined first.
  FASTSVDD_INLINE void prefetch(int64_t step, Worker worker) const {
    const Range rows = rows_of(step, worker);
    for (int64_t at = rows.begin; at < rows.end; ++at) {
      const float *row = batches_.rows[source(step, at)], *center = batches_.centers[source(step, at)];
      __builtin_prefetch(row, 0, 2), __builtin_prefetch(row + batches_.rows.columns - 1, 0, 2);
      for (int64_t column = 0; column < batches_.centers.columns; column += PaddedMatrix<float>::kLine) {
        __builtin_prefetch(center + column, 0, 2);
      }
    }
  }

  void gather(int64_t step, Worker worker) {
    const Range rows = rows_of(step, worker);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::copy_n(batches_.rows[source(step, row)], batches_.rows.columns, inputs_[step % 2][row]);
    }
  }

  void forward(Matrix<float> input, Range rows) {
    for (size_t at = 0; at < later_.size(); ++at) {
      const float slope = at + 1 < later_.size() ? settings_.slope : 1.0f;
      if (at == 0 && !slices_.empty()) {
        add_up_slices(rows, slope);
      } else {
        later_[at].forward(at ? later_[at - 1].output.view() : input, rows, slope);
      }
    }
  }

  void add_up_slices(Range rows, float slope) {
    const Matrix<float> to = later_[0].output.view();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = 0; column < to.columns; column += kLanes<float>) {
        Floats sum{};
        for (const Slice& slice : slices_) sum += load(slice.second.output[row] + column);
        store(to[row] + column, leaky_relu(sum, slope));
      }
    }
  }

  // Leaves each row's offset from its centre where the output's gradient will be.
  void measure(int64_t step, Range rows) {
    Layer& last = later_.back();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* __restrict output = last.output[row], * __restrict center = batches_.centers[source(step, row)];
      float* __restrict offset = last.gradient[row];
      distances_[row] = squared_difference(output, center, last.outputs);
      for (int64_t at = 0; at < last.outputs; ++at) offset[at] = output[at] - center[at];
    }
  }

  // Turns these rows' offsets into the loss's gradient in them. For the soft boundary it returns the batch's loss.
  float differentiate(int64_t size, Range rows, float* scratch) {
    Layer& last = later_.back();
    const auto set_gradient = [&](auto weight) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float slope = 2 * weight(distances_[row]);
        float* values = last.gradient[row];
        for (int64_t at = 0; at < last.outputs; ++at) values[at] *= slope;
      }
    };
    if (settings_.nu == 0) {
      set_gradient([size](float) { return 1.0f / size; });
      return 0;
    }
    const int64_t outside = rows_outside(size, settings_.nu);
    std::copy_n(distances_.data(), size, scratch);
    const float radius = outside == size ? 0 : Select<kIsa, float>::largest_in_place(scratch, size, outside);
    const SoftBoundary<float> objective(radius, true, Losses::hinge(distances_.data(), size, radius), size,
                                        settings_.nu);
    set_gradient([&](float distance) { return objective.weight(distance); });
    return objective.loss;
  }

  void update(Slice& slice, Matrix<float> input, int64_t size, AdamStep adam) {
    auto& [first, second] = slice;
    const Matrix<float> upstream = later_[0].gradient.view();
    second.backward(upstream, first, {0, size}, settings_.slope);
    second.update(first.output.view(), upstream, size, {0, second.inputs}, adam);
    second.refresh_transpose({0, second.inputs});
    first.update(input, first.gradient.view(), size, {0, first.inputs}, adam);
  }

  void update_later_layers(Matrix<float> input, int64_t size, AdamStep adam, Worker worker) {
    for (size_t at = !slices_.empty(); at < later_.size(); ++at) {
      Layer& layer = later_[at];
      const Range mine = worker.share(layer.inputs, PaddedMatrix<float>::kLine);
      layer.update(at ? later_[at - 1].output.view() : input, layer.gradient.view(), size, mine, adam);
      if (at) layer.refresh_transpose(mine);
    }
  }

  Batches batches_;
  TrainingSettings settings_;
  int64_t largest_;
  PaddedMatrix<float> inputs_[2];  // This step's rows, and the next one's.
  std::vector<Slice> slices_;      // None if the network has one layer.
  std::vector<Layer> later_;       // If there are slices, the first is the second layer, whose weights they hold.
  std::vector<float> distances_;
  std::vector<std::vector<float>> scratch_;
  Barrier barrier_;
};

}  // namespace

template <Isa isa>
void DenseTrainer<isa>::train(const std::vector<TrainedLayer>& layers, Batches batches, TrainingSettings settings,
                              float* losses, Context context) {
  Training training(layers, batches, settings, context);
  parallel(training.threads, [&](Worker worker) { training.run(worker, losses); });
  training.write_back();
}

template struct DenseTrainer<kIsa>;

}  // namespace fastsvdd::cpu
