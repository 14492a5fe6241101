#include "cpu/dense_scorer.h"

#include <functional>
#include <limits>

#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 8 * kTileRows;
constexpr int64_t kProductsPerThread = 1 << 21;
constexpr int64_t kPanel = Panels<float>::kWidth;

struct PackedLayer {
  Panels<float> weights;
  std::vector<int64_t> depths;  // For each panel, the inputs up to the last that it uses.
  std::vector<float> shift;     // Subtracted from the layer's output.

  explicit PackedLayer(Matrix<const float> given) : weights(given.columns, given.rows), shift(weights.columns()) {
    for (int64_t first = 0; first < given.rows; first += kPanel) {
      const Matrix<float> panel = weights.panel(first);
      copy_transposed(given.row_range(first, std::min(first + kPanel, given.rows)), panel);
      int64_t depth = panel.rows;
      while (depth > 0 && std::all_of(panel[depth - 1], panel[depth - 1] + kPanel, std::logical_not())) --depth;
      depths.push_back(depth);
    }
  }

  void apply(Matrix<const float> input, float slope, Matrix<float> output) const {
    for (int64_t first = 0; first < weights.columns(); first += kPanel) {
      product(as_is(input), weights.panel(first).row_range(0, depths[first / kPanel]),
              [to = output.column_range(first, first + kPanel), less = shift.data() + first, slope](
                  int64_t row, int64_t column, Vector<float> value) {
                store(to[row] + column, leaky_relu(value, slope) - load(less + column));
              });
    }
  }
};

// ⟨direction, values⟩ / ‖values‖. Both are padded with zeros to whole vectors.
double projection(const float* values, const std::vector<float>& direction) {
  Vector<float> along{}, squares{};
  for (size_t at = 0; at < direction.size(); at += kLanes<float>) {
    along += load(values + at) * load(&direction[at]);
    squares += load(values + at) * load(values + at);
  }
  const double result = sum<float>(along) / std::sqrt(double(sum<float>(squares)));
  return std::isfinite(result) ? result : 0;
}

class PackedScorer final : public DenseScorer {
 public:
  explicit PackedScorer(const DenseModel& model)
      : columns_(model.layers[0].columns - 1),
        widest_(model.layers[0].columns),
        center_(model.center, model.center + model.layers.back().rows),
        constant_(model.constant),
        slope_(model.slope),
        gain_(model.gain) {
    pack(model.layers, layers_);
    pack(model.frozen, frozen_);
    if (model.shift) std::copy_n(model.shift, model.layers.back().columns, layers_.end()[-2].shift.data());
    if (model.direction) {
      direction_.resize(round_up(model.layers.back().columns, kLanes<float>));
      std::copy_n(model.direction, model.layers.back().columns, direction_.data());
    }
  }

  int64_t columns() const override { return columns_; }
  int64_t coordinates() const override { return std::ssize(center_) + 1; }

  void score(Matrix<const float> rows, const double* excess, DenseResults results, Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float* hidden) {
      const double coordinate = gain_ * excess[row];
      const float distance = squared_difference(output, center_.data(), center_.size());
      // A finite row gives NaN only by overflowing.
      results.scores[row] =
          coordinate * coordinate + (distance == distance ? distance : std::numeric_limits<float>::infinity());
      if (results.points) *std::copy_n(output, center_.size(), results.points + row * coordinates()) = coordinate;
      if (results.projections) results.projections[row] = projection(hidden, direction_);
    });
  }

  void map(Matrix<const float> rows, Matrix<float> outputs, Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float*) {
      std::copy_n(output, center_.size(), outputs[row]);
    });
  }

 private:
  void pack(const std::vector<Matrix<const float>>& given, std::vector<PackedLayer>& packed) {
    for (const Matrix<const float>& layer : given) {
      packed.emplace_back(layer);
      widest_ = std::max(widest_, layer.rows);
      weights_ += layer.rows * layer.columns;
    }
  }

  // Calls body(row, its output, the last layer's input) for every row, a tile of rows at a time.
  void each_output(Matrix<const float> rows, Context context, auto body) const {
    const int64_t tile = std::min(rows.rows, kRowsAtOnce), buffers = frozen_.empty() ? 2 : 3;
    const int threads = threads_for(rows.rows * weights_, kProductsPerThread, context);
    PaddedMatrix<float> scratch(buffers * tile * threads, widest_);
    parallel_tiles(rows.rows, tile, threads, [&](Range part, int thread) {
      [[maybe_unused]] FlushSubnormals flush;
      const Matrix<const float> mine = rows.row_range(part.begin, part.end);
      const auto buffer = [&](int64_t number) {
        const int64_t top = (buffers * thread + number) * tile;
        return scratch.view().row_range(top, top + mine.rows);
      };
      Matrix<float> outputs = buffer(0), spare = buffer(1);
      pass_through(layers_, mine, outputs, spare);
      if (!frozen_.empty()) {
        Matrix<float> less = buffer(2);
        pass_through(frozen_, mine, less, spare);
        for (int64_t row = 0; row < mine.rows; ++row) {
          std::transform(outputs[row], outputs[row] + center_.size(), less[row], outputs[row], std::minus());
        }
      }
      for (int64_t row = 0; row < mine.rows; ++row) body(part.begin + row, outputs[row], spare[row]);
    });
  }

  // The two buffers take turns, and `outputs` ends as the one that holds the result.
  void pass_through(const std::vector<PackedLayer>& layers, Matrix<const float> rows, Matrix<float>& outputs,
                    Matrix<float>& spare) const {
    for (int64_t row = 0; row < rows.rows; ++row) *std::copy_n(rows[row], columns_, outputs[row]) = constant_;
    for (const PackedLayer& layer : layers) {
      layer.apply(outputs, &layer == &layers.back() ? 1 : slope_, spare);
      std::swap(outputs, spare);
    }
  }

  int64_t columns_, widest_, weights_ = 0;
  std::vector<PackedLayer> layers_, frozen_;
  std::vector<float> center_, direction_;
  float constant_, slope_;
  double gain_;
};

}  // namespace

template <>
std::unique_ptr<DenseScorer> make_dense_scorer<kIsa>(const DenseModel& model) {
  return std::make_unique<PackedScorer>(model);
}

}  // namespace fastsvdd::cpu
