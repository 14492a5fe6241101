#include "cpu/dense_scorer.h"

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

class PackedScorer final : public DenseScorer {
 public:
  explicit PackedScorer(const DenseModel& model)
      : columns_(model.layers[0].columns - 1),
        widest_(model.layers[0].columns),
        center_(model.center, model.center + model.layers.back().rows),
        constant_(model.constant),
        slope_(model.slope),
        gain_(model.gain) {
    for (const Matrix<const float>& layer : model.layers) {
      layers_.emplace_back(layer);
      widest_ = std::max(widest_, layer.rows);
      weights_ += layer.rows * layer.columns;
    }
    if (model.shift) std::copy_n(model.shift, model.layers.back().columns, layers_.end()[-2].shift.data());
  }

  int64_t columns() const override { return columns_; }
  int64_t coordinates() const override { return std::ssize(center_) + 1; }

  void score(Matrix<const float> rows, const double* excess, double* scores, double* points,
             Context context) const override {
    const int64_t tile = std::min(rows.rows, kRowsAtOnce);
    const int threads = threads_for(rows.rows * weights_, kProductsPerThread, context);
    PaddedMatrix<float> scratch(2 * tile * threads, widest_);
    parallel_tiles(rows.rows, tile, threads, [&](Range part, int thread) {
      const int64_t count = part.end - part.begin, top = 2 * tile * thread;
      score_tile(rows.row_range(part.begin, part.end), excess + part.begin, scratch.view().row_range(top, top + count),
                 scratch.view().row_range(top + tile, top + tile + count), scores + part.begin,
                 points ? points + part.begin * coordinates() : nullptr);
    });
  }

 private:
  void score_tile(Matrix<const float> rows, const double* excess, Matrix<float> input, Matrix<float> output,
                  double* scores, double* points) const {
    [[maybe_unused]] FlushSubnormals flush;
    for (int64_t row = 0; row < rows.rows; ++row) {
      const double coordinate = gain_ * excess[row];
      scores[row] = coordinate * coordinate;
      if (points) points[(row + 1) * coordinates() - 1] = coordinate;
      *std::copy_n(rows[row], columns_, input[row]) = constant_;
    }
    for (const PackedLayer& layer : layers_) {
      layer.apply(input, &layer == &layers_.back() ? 1 : slope_, output);
      std::swap(input, output);
    }
    for (int64_t row = 0; row < rows.rows; ++row) {
      const float distance = squared_difference(input[row], center_.data(), center_.size());
      if (points) std::copy_n(input[row], center_.size(), points + row * coordinates());
      // A finite row gives NaN only by overflowing.
      scores[row] += distance == distance ? distance : std::numeric_limits<float>::infinity();
    }
  }

  int64_t columns_, widest_, weights_ = 0;
  std::vector<PackedLayer> layers_;
  std::vector<float> center_;
  float constant_, slope_;
  double gain_;
};

}  // namespace

template <>
std::unique_ptr<DenseScorer> make_dense_scorer<kIsa>(const DenseModel& model) {
  return std::make_unique<PackedScorer>(model);
}

}  // namespace fastsvdd::cpu
