#include "cpu/dense_scorer.h"

#include <functional>
#include <limits>
#include <optional>

#include "cpu/dense_layers.h"
#include "cpu/nearest.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kProductsPerThread = 1 << 21;

class PackedScorer final : public DenseScorer {
 public:
  explicit PackedScorer(const DenseModel& model)
      : columns_(model.layers[0].columns - 1),
        outputs_(model.centers.columns),
        centers_(model.centers[0], model.centers[model.centers.rows]),
        slope_(model.slope),
        gain_(model.gain),
        start_(model.start) {
    pack(model, model.layers, layers_);
    pack(model, model.frozen, frozen_);
    if (model.centers.rows > 1) nearest_ = Nearest<kIsa>::pack(model.centers), weights_ += std::ssize(centers_);
    if (model.direction) {
      direction_.assign(model.direction, model.direction + (model.shift ? model.layers.back().columns : columns_));
      shift_.resize(direction_.size());
      if (model.shift) std::copy_n(model.shift, shift_.size(), shift_.data());
    }
  }

  int64_t columns() const override { return columns_; }
  int64_t coordinates() const override { return outputs_ + 1; }

  void score(Matrix<const float> rows, const double* excess, double* scores, double* points,
             Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float* hidden, const float* center) {
      const double coordinate = gain_ * excess[row], growth = factor(shifted_ ? hidden : rows[row]);
      const float distance = squared_difference(output, center, outputs_);
      // A finite row gives NaN only by overflowing.
      scores[row] = coordinate * coordinate +
                    (distance == distance ? distance * growth : std::numeric_limits<double>::infinity());
      if (!points) return;
      const auto place = [stretch = std::sqrt(growth)](double value, double origin) {
        return stretch * (value - origin);
      };
      *std::transform(output, output + outputs_, center, points + row * coordinates(), place) = coordinate;
    });
  }

  void map(Matrix<const float> rows, Matrix<float> outputs, Context context) const override {
    each_output(rows, context, [&](int64_t row, const float* output, const float*, const float* center) {
      std::transform(output, output + outputs_, center, outputs[row], std::minus());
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
    const int64_t count = std::ssize(direction_), whole = count / kLanes<float> * kLanes<float>;
    Vector<float> along{};
    for (int64_t at = 0; at < whole; at += kLanes<float>)
      along += (load(hidden + at) - load(&shift_[at])) * load(&direction_[at]);
    double projection = sum<float>(along);
    for (int64_t at = whole; at < count; ++at) projection += (hidden[at] - shift_[at]) * direction_[at];
    projection /= std::sqrt(double{squared_difference(hidden, shift_.data(), count)});
    return std::exp(std::max(0.0, (std::isfinite(projection) ? projection : 0) - start_));
  }

  // Calls body(row, its output, the last layer's input, its centre) for every row, a tile of rows at a time.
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
          std::transform(outputs[row], outputs[row] + outputs_, less[row], outputs[row], std::minus());
        }
      }
      double distances[kRowsAtOnce];
      int64_t nearest[kRowsAtOnce] = {};  // −1 for an output that has overflowed.
      if (nearest_)
        nearest_->search(Matrix<const float>(outputs.column_range(0, outputs_)), {}, {distances, nearest}, {1});
      for (int64_t row = 0; row < mine.rows; ++row) {
        body(part.begin + row, outputs[row], spare[row], &centers_[std::max<int64_t>(nearest[row], 0) * outputs_]);
      }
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

  int64_t columns_, outputs_, widest_ = 0, weights_ = 0;
  std::vector<DenseLayer> layers_, frozen_;
  std::optional<SparseInputLayer> shifted_;  // The last layer, if it has a shift.
  std::unique_ptr<NearestCenter> nearest_;   // If there are several centres.
  std::vector<float> centers_, shift_, direction_;
  float slope_;
  double gain_, start_;
};

}  // namespace

template <>
std::unique_ptr<DenseScorer> make_dense_scorer<kIsa>(const DenseModel& model) {
  return std::make_unique<PackedScorer>(model);
}

}  // namespace fastsvdd::cpu
