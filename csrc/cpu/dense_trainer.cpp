// Many steps of Deep SVDD on a small dense network, with everything in cache. A step has two phases: threads first
// share the batch's rows (forward, loss, backward), and then the weights (gradient and Adam, fused).
#include "cpu/dense_trainer.h"

#include "core/adam.h"
#include "cpu/loss.h"
#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/product.h"
#include "cpu/select.h"

namespace fastsvdd::cpu {
namespace {

using Floats = Vector<float>;
constexpr int64_t kProductsPerThread = 1 << 20;  // Of a forward pass. With fewer, sharing the weights costs more.

// A layer in the layout of the products: inputs × outputs, padded with zeros that stay zero.
struct Layer {
  int64_t inputs, outputs;
  PaddedMatrix<float> weights, first_moment, second_moment;
  PaddedMatrix<float> backward_weights;  // The transpose.
  PaddedMatrix<float> input, output_gradient;

  Layer(const TrainedLayer& given, int64_t batch)
      : inputs(given.weights.columns),
        outputs(given.weights.rows),
        weights(inputs, outputs),
        first_moment(inputs, outputs),
        second_moment(inputs, outputs),
        backward_weights(outputs, inputs),
        input(batch, inputs),
        output_gradient(batch, outputs) {
    copy_transposed<float>(given.weights, weights.view());
    copy_transposed<float>(given.first_moment, first_moment.view());
    copy_transposed<float>(given.second_moment, second_moment.view());
    copy_rows<float>(given.weights, backward_weights.view());
  }

  void write_back(const TrainedLayer& given) const {
    copy_transposed(weights.view().column_range(0, outputs), given.weights);
    copy_transposed(first_moment.view().column_range(0, outputs), given.first_moment);
    copy_transposed(second_moment.view().column_range(0, outputs), given.second_moment);
  }
};

class Training {
 public:
  Training(const std::vector<TrainedLayer>& layers, Batches batches, TrainingSettings settings, Context context)
      : batches_(batches), settings_(settings) {
    int64_t largest = 0, weights = 0;
    for (int64_t step = 0; step < batches.steps; ++step) largest = std::max(largest, batch_size(step));
    for (const TrainedLayer& layer : layers) {
      layers_.emplace_back(layer, largest);
      weights += layer.weights.rows * layer.weights.columns;
    }
    threads = std::min<int64_t>(threads_for(largest * weights, kProductsPerThread, context), divide_up(largest, 12));
    distances_.resize(largest);
    scratch_.assign(threads, distances_);
  }

  int threads;

  void run(Worker worker, float* losses) {
    [[maybe_unused]] FlushSubnormals flush;
    for (int64_t step = 0; step < batches_.steps; ++step) {
      const int64_t size = batch_size(step);
      const Range rows = worker.share(size, 2);
      forward(batches_.order + batches_.starts[step], rows);
      if (step + 1 < batches_.steps) prefetch(step + 1, worker);
      barrier_.wait(worker);
      const float loss = differentiate(size, rows, scratch_[worker.index].data());
      if (worker.index == 0) losses[step] = loss;
      backward(rows);
      barrier_.wait(worker);
      update(AdamStep(settings_.steps_taken + step + 1, settings_.learning_rate, settings_.weight_decay), size, worker);
      barrier_.wait(worker);
    }
  }

  void write_back(const std::vector<TrainedLayer>& layers) const {
    for (size_t at = 0; at < layers.size(); ++at) layers_[at].write_back(layers[at]);
  }

 private:
  int64_t batch_size(int64_t step) const { return batches_.starts[step + 1] - batches_.starts[step]; }

  static Matrix<float> part(PaddedMatrix<float>& matrix, Range rows) {
    return matrix.view().row_range(rows.begin, rows.end);
  }

  // Random rows of a large table are in no cache.
  void prefetch(int64_t step, Worker worker) const {
    const Range rows = worker.share(batch_size(step), 2);
    for (int64_t at = rows.begin; at < rows.end; ++at) {
      const int64_t index = batches_.order[batches_.starts[step] + at];
      const float *row = batches_.rows[index], *center = batches_.centers[index];
      __builtin_prefetch(row, 0, 2), __builtin_prefetch(row + batches_.rows.columns - 1, 0, 2);
      for (int64_t column = 0; column < batches_.centers.columns; column += PaddedMatrix<float>::kLine) {
        __builtin_prefetch(center + column, 0, 2);
      }
    }
  }

  // Leaves each row's offset from its centre where the output's gradient will be.
  void forward(const int64_t* batch, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::copy_n(batches_.rows[batch[row]], batches_.rows.columns, layers_[0].input[row]);
    }
    Layer& last = layers_.back();
    for (size_t at = 0; at < layers_.size(); ++at) {
      const bool hidden = at + 1 < layers_.size();
      const Matrix<float> output = part(hidden ? layers_[at + 1].input : last.output_gradient, rows);
      product(as_is(part(layers_[at].input, rows)), layers_[at].weights.view(),
              [output, slope = hidden ? settings_.slope : 1.0f](int64_t row, int64_t column, Floats value) {
                store(output[row] + column, leaky_relu(value, slope));
              });
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* __restrict output = last.output_gradient[row];
      const float* __restrict center = batches_.centers[batch[row]];
      distances_[row] = squared_difference(output, center, last.outputs);
      for (int64_t at = 0; at < last.outputs; ++at) output[at] -= center[at];
    }
  }

  // Turns these rows' offsets into the loss's gradient in them, and returns the whole batch's loss.
  float differentiate(int64_t size, Range rows, float* scratch) {
    using Losses = Loss<kIsa, float>;
    Layer& last = layers_.back();
    const auto set_gradient = [&](auto weight) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float slope = 2 * weight(distances_[row]);
        float* values = last.output_gradient[row];
        for (int64_t at = 0; at < last.outputs; ++at) values[at] *= slope;
      }
    };
    if (settings_.nu == 0) {
      set_gradient([size](float) { return 1.0f / size; });
      return Losses::mean(distances_.data(), size);
    }
    const int64_t outside = rows_outside(size, settings_.nu);
    std::copy_n(distances_.data(), size, scratch);
    const float radius = outside == size ? 0 : Select<kIsa, float>::largest_in_place(scratch, size, outside);
    const SoftBoundary<float> objective(radius, true, Losses::hinge(distances_.data(), size, radius), size,
                                        settings_.nu);
    set_gradient([&](float distance) { return objective.weight(distance); });
    return objective.loss;
  }

  void backward(Range rows) {
    for (size_t at = layers_.size() - 1; at > 0; --at) {
      const Matrix<float> input = part(layers_[at].input, rows), below = part(layers_[at - 1].output_gradient, rows);
      product(as_is(part(layers_[at].output_gradient, rows)), layers_[at].backward_weights.view(),
              [input, below, slope = settings_.slope](int64_t row, int64_t column, Floats gradient) {
                store(below[row] + column, load(input[row] + column) > 0 ? gradient : gradient * slope);
              });
    }
  }

  void update(AdamStep adam, int64_t size, Worker worker) {
    for (Layer& layer : layers_) {
      const Range mine = worker.share(layer.inputs, PaddedMatrix<float>::kLine);
      const Matrix<float> weights = part(layer.weights, mine);
      const auto step = [adam, weights, firsts = part(layer.first_moment, mine).data,
                         seconds = part(layer.second_moment, mine).data](int64_t row, int64_t column, Floats gradient)
                            __attribute__((always_inline)) {
                              const int64_t at = row * weights.stride + column;
                              Floats weight = load(weights.data + at);
                              Floats first = load(firsts + at), second = load(seconds + at);
                              adam.update(gradient, weight, first, second, [](Floats x) { return square_root(x); });
                              store(weights.data + at, weight);
                              store(firsts + at, first);
                              store(seconds + at, second);
                            };
      product(transposed(part(layer.input, {0, size}).column_range(mine.begin, mine.end)),
              part(layer.output_gradient, {0, size}), step);
      if (&layer != layers_.data()) {
        copy_transposed<float>(weights.column_range(0, layer.outputs),
                               layer.backward_weights.view().column_range(mine.begin, mine.end));
      }
    }
  }

  Batches batches_;
  TrainingSettings settings_;
  std::vector<Layer> layers_;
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
  training.write_back(layers);
}

template struct DenseTrainer<kIsa>;

}  // namespace fastsvdd::cpu
