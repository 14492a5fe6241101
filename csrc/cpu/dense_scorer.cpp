#include "cpu/dense_scorer.h"

#include <functional>
#include <limits>
#include <optional>

#include "cpu/dense_layers.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kProductsPerThread = 1 << 21;

class PackedScorer final : public DenseScorer {
 public:
  explicit PackedScorer(const DenseModel& model)
      : columns_(model.layers[0].columns - 1),
        center_(model.center, model.center + model.layers.back().rows),
        slope_(model.slope),
        gain_(model.gain),
        start_(model.start) {
    pack(model, model.layers, layers_);
    pack(model, model.frozen, frozen_);
    if (model.direction) {
      direction_.resize(round_up(model.layers.back().columns, kLanes<float>));
      shift_ = direction_;
      std::copy_n(model.direction, model.layers.back().columns, direction_.data());
      std::copy_n(model.shift, model.layers.back().columns, shift_.data());
    }
  }

  int64_t columns() const override { return columns_; }
  int64_t coordinates() const override { return std::ssize(center_) + 1; }

  void score(Matrix<const float> rows, const double* excess, double* scores, double* points,
             Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float* hidden) {
      const double coordinate = gain_ * excess[row], growth = factor(hidden);
      const float distance = squared_difference(output, center_.data(), center_.size());
      // A finite row gives NaN only by overflowing.
      scores[row] = coordinate * coordinate +
                    (distance == distance ? distance * growth : std::numeric_limits<double>::infinity());
      if (!points) return;
      // With a direction, a point is measured from the centre, and stretched to match its score.
      const auto place = [&, stretch = std::sqrt(growth)](float value, float center) -> double {
        return direction_.empty() ? value : stretch * (value - center);
      };
      *std::transform(output, output + center_.size(), center_.data(), points + row * coordinates(), place) =
          coordinate;
    });
  }

  void map(Matrix<const float> rows, Matrix<float> outputs, Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float*) {
      std::copy_n(output, center_.size(), outputs[row]);
    });
  }

 private:
  void pack(const DenseModel& model, const std::vector<Matrix<const float>>& given, std::vector<DenseLayer>& packed) {
    for (const Matrix<const float>& layer : given) {
      if (model.shift && &layer == &model.layers.back()) {
        shifted_.emplace(layer, model.shift);
      } else {
        packed.emplace_back(layer, packed.empty() ? &model.constant : nullptr);
      }
      widest_ = std::max(widest_, round_up(layer.rows, SparseInputLayer::kBlock));
      weights_ += layer.rows * layer.columns;
    }
  }

  double factor(const float* hidden) const {
    if (direction_.empty()) return 1;
    Vector<float> along{}, squares{};
    for (size_t at = 0; at < direction_.size(); at += kLanes<float>) {
      const Vector<float> centred = load(hidden + at) - load(&shift_[at]);
      along += centred * load(&direction_[at]);
      squares += centred * centred;
    }
    const double projection = sum<float>(along) / std::sqrt(double{sum<float>(squares)});
    return std::exp(std::max(0.0, (std::isfinite(projection) ? projection : 0) - start_));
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
  void pass_through(const std::vector<DenseLayer>& layers, Matrix<const float> rows, Matrix<float>& outputs,
                    Matrix<float>& spare) const {
    for (const DenseLayer& layer : layers) {
      layer.apply(rows, &layer == &layers.back() && !shifted_ ? 1 : slope_, spare);
      std::swap(outputs, spare);
      rows = outputs;
    }
    if (shifted_) {
      shifted_->apply(outputs, spare);
      std::swap(outputs, spare);
    }
  }

  int64_t columns_, widest_ = 0, weights_ = 0;
  std::vector<DenseLayer> layers_, frozen_;
  std::optional<SparseInputLayer> shifted_;  // The last layer, if it has a shift.
  std::vector<float> center_, shift_, direction_;
  float slope_;
  double gain_, start_;
};

}  // namespace

template <>
std::unique_ptr<DenseScorer> make_dense_scorer<kIsa>(const DenseModel& model) {
  return std::make_unique<PackedScorer>(model);
}

}  // namespace fastsvdd::cpu
