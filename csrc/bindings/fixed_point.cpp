#include "cpu/fixed_point.h"

#include <array>

#include "bindings/arrays.h"

namespace fastsvdd::bindings {
namespace {

using cpu::TransformerBlock;
using Weights = std::pair<Array<float>, Array<float>>;  // And their bias.

cpu::Affine linear_of(const Weights& weights) {
  const Matrix<const float> matrix = matrix_of(weights.first);
  require(matrix.rows > 0 && matrix.columns > 0 && matrix.columns <= TransformerBlock::kMostInputs,
          "a fixed-point layer needs an output, and from 1 to 1,048,576 inputs");
  return {matrix, vector_of(weights.second, matrix.rows)};
}

cpu::Affine linear_of(const Weights& weights, int64_t outputs, int64_t inputs) {
  const cpu::Affine layer = linear_of(weights);
  require(layer.weight.rows == outputs && layer.weight.columns == inputs, "a block's layers do not fit together");
  return layer;
}

cpu::Affine norm_of(const Weights& weights, int64_t width) {
  return {{vector_of(weights.first, width), 1, width}, vector_of(weights.second, width)};
}

// The layers are in the order of cpu::BlockWeights.
std::unique_ptr<TransformerBlock> make_block(const std::array<Weights, 6>& layers, int64_t heads, float epsilon) {
  const cpu::Affine expand = linear_of(layers[4]);
  const int64_t width = expand.weight.columns;
  require(heads > 0 && width % heads == 0, "a block's width must be a multiple of its heads");
  const cpu::BlockWeights weights{norm_of(layers[0], width),
                                  linear_of(layers[1], 3 * width, width),
                                  linear_of(layers[2], width, width),
                                  norm_of(layers[3], width),
                                  expand,
                                  linear_of(layers[5], width, expand.weight.rows),
                                  heads,
                                  epsilon};
  return with_isa([&](auto isa) { return cpu::FixedPoint<isa>::block(weights); });
}

Array<float> apply(const TransformerBlock& layer, const Array<float>& rows, int threads) {
  const Matrix<const float> matrix = matrix_of(rows);
  require(matrix.columns == layer.width() && matrix.rows <= TransformerBlock::kMostInputs,
          "the rows do not fit the layer");
  Array<float> results({matrix.rows, layer.width()});
  if (const Matrix<float> output{results.mutable_data(), matrix.rows, layer.width()}; matrix.rows > 0) {
    py::gil_scoped_release release;
    layer.apply(matrix, output, {threads});
  }
  return results;
}

}  // namespace

void bind_fixed_point(py::module_& module) {
  py::class_<TransformerBlock>(module, "TransformerBlock").def(py::init(&make_block)).def("apply", apply);
}

}  // namespace fastsvdd::bindings
