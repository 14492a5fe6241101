#include <algorithm>
#include <optional>

#include "bindings/arrays.h"
#include "cpu/dense_scorer.h"
#include "cpu/dense_trainer.h"

namespace fastsvdd::bindings {
namespace {

// Returns the network's number of outputs.
int64_t require_chain(const std::vector<Matrix<const float>>& layers, int64_t inputs) {
  require(!layers.empty(), "a network needs a layer");
  for (const Matrix<const float>& layer : layers) {
    require(layer.columns == inputs && layer.rows > 0, "a layer's shape does not match the one before it");
    inputs = layer.rows;
  }
  return inputs;
}

cpu::Batches batches_of(const Array<float>& rows, const Array<float>& centers, const Array<int64_t>& order,
                        const Array<int64_t>& starts) {
  const cpu::Batches batches{matrix_of(rows), matrix_of(centers), order.data(), starts.data(), starts.size() - 1};
  require(batches.centers.rows == batches.rows.rows, "each row needs a centre");
  const int64_t* end = batches.starts + starts.size();
  require(batches.steps > 0 && batches.starts[0] == 0 && end[-1] == order.size() &&
              std::adjacent_find(batches.starts, end, std::greater_equal()) == end,
          "the batches must divide the order");
  require(std::all_of(batches.order, batches.order + order.size(),
                      [&](int64_t row) { return 0 <= row && row < batches.rows.rows; }),
          "the order names a row that does not exist");
  return batches;
}

// Each layer is a 3 × outputs × inputs array of its weights and Adam's moments, which are updated in place.
Array<float> train_dense(std::vector<Array<float>> layers, const Array<float>& rows, const Array<float>& centers,
                         const Array<int64_t>& order, const Array<int64_t>& starts, double nu, float slope,
                         double learning_rate, double weight_decay, int64_t steps_taken, int threads) {
  std::vector<cpu::TrainedLayer> trained;
  std::vector<Matrix<const float>> shapes;
  for (Array<float>& layer : layers) {
    require(layer.ndim() == 3 && layer.shape(0) == 3 && layer.size() > 0, "a layer needs weights and two moments");
    const auto part = [&](int at) { return Matrix<float>{layer.mutable_data(at), layer.shape(1), layer.shape(2)}; };
    trained.push_back({part(0), part(1), part(2)});
    shapes.push_back(part(0));
  }
  const cpu::Batches batches = batches_of(rows, centers, order, starts);
  require(0 <= nu && nu <= 1, "nu must be in [0, 1]");
  require(require_chain(shapes, batches.rows.columns) == batches.centers.columns, "the centres have the wrong width");
  const cpu::TrainingSettings settings{nu, slope, learning_rate, weight_decay, steps_taken};
  Array<float> losses(batches.steps);
  float* output = losses.mutable_data();
  {
    py::gil_scoped_release release;
    with_isa([&](auto isa) { cpu::DenseTrainer<isa>::train(trained, batches, settings, output, {threads}); });
  }
  return losses;
}

std::unique_ptr<cpu::DenseScorer> make_scorer(float constant, const std::vector<Array<float>>& layers,
                                              const std::vector<Array<float>>& frozen, float slope,
                                              const std::optional<Array<float>>& shift,
                                              const std::optional<Array<float>>& direction, const Array<float>& centers,
                                              double gain, double start) {
  cpu::DenseModel model{constant, {}, {}, slope, nullptr, nullptr, matrix_of(centers), gain, start};
  for (const Array<float>& layer : layers) model.layers.push_back(matrix_of(layer));
  require(!layers.empty() && model.layers[0].columns > 1, "a network needs a layer with inputs");
  const int64_t outputs = require_chain(model.layers, model.layers[0].columns);
  require(model.centers.rows > 0 && model.centers.columns == outputs, "the centres do not fit the network");
  for (const Array<float>& layer : frozen) model.frozen.push_back(matrix_of(layer));
  require(frozen.empty() || require_chain(model.frozen, model.layers[0].columns) == outputs,
          "the two branches must have the same outputs");
  if (shift) {
    require(layers.size() > 1 && frozen.empty(), "a shift needs a hidden layer, and no second branch");
    model.shift = vector_of(*shift, model.layers.back().columns);
  }
  if (direction) model.direction = vector_of(*direction, shift ? shift->size() : model.layers[0].columns - 1);
  return with_isa([&](auto isa) { return cpu::make_dense_scorer<isa>(model); });
}

template <bool wants_points>
Array<double> scores(const cpu::DenseScorer& scorer, const py::array& rows, const py::array& excess, int threads) {
  const Matrix<const float> matrix = matrix_of(exactly<float>(rows));
  require(matrix.columns == scorer.columns() && matrix.rows > 0, "the rows do not fit the model");
  const double* excesses = vector_of(exactly<double>(excess), matrix.rows);
  Array<double> scores(matrix.rows);
  Array<double> result = wants_points ? Array<double>({matrix.rows, scorer.coordinates()}) : scores;
  double *to_scores = scores.mutable_data(), *to_points = wants_points ? result.mutable_data() : nullptr;
  {
    py::gil_scoped_release release;
    scorer.score(matrix, excesses, to_scores, to_points, {threads});
  }
  return result;
}

Array<float> outputs_of(const cpu::DenseScorer& scorer, const Array<float>& rows, int threads) {
  const Matrix<const float> matrix = matrix_of(rows);
  require(matrix.columns == scorer.columns() && matrix.rows > 0, "the rows do not fit the model");
  Array<float> result({matrix.rows, scorer.coordinates() - 1});
  const Matrix<float> outputs{result.mutable_data(), result.shape(0), result.shape(1)};
  {
    py::gil_scoped_release release;
    scorer.map(matrix, outputs, {threads});
  }
  return result;
}

}  // namespace

void bind_dense(py::module_& module) {
  module.def("train_dense", train_dense);
  py::class_<cpu::DenseScorer>(module, "DenseScorer")
      .def(py::init(&make_scorer))
      .def("scores", scores<false>)
      .def("points", scores<true>)
      .def("outputs", outputs_of);
}

}  // namespace fastsvdd::bindings
