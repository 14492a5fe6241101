#include "cpu/fixed_point.h"

#include <optional>

#include "bindings/arrays.h"

namespace fastsvdd::bindings {
namespace {

std::unique_ptr<cpu::FixedPointLinear> make_layer(const Array<float>& weight, const std::optional<Array<float>>& bias) {
  const Matrix<const float> matrix = matrix_of(weight);
  require(matrix.rows > 0 && matrix.columns > 0 && matrix.columns <= cpu::FixedPointLinear::kMostInputs,
          "a fixed-point layer needs an output, and from 1 to 1,048,576 inputs");
  const float* offsets = bias ? vector_of(*bias, matrix.rows) : nullptr;
  return with_isa([&](auto isa) { return cpu::make_fixed_point_linear<isa>(matrix, offsets); });
}

Array<float> apply(const cpu::FixedPointLinear& layer, const Array<float>& rows, int threads) {
  const Matrix<const float> matrix = matrix_of(rows);
  require(matrix.columns == layer.inputs(), "the rows do not fit the layer");
  Array<float> results({matrix.rows, layer.outputs()});
  if (const Matrix<float> output{results.mutable_data(), matrix.rows, layer.outputs()}; matrix.rows > 0) {
    py::gil_scoped_release release;
    layer.apply(matrix, output, {threads});
  }
  return results;
}

}  // namespace

void bind_fixed_point(py::module_& module) {
  py::class_<cpu::FixedPointLinear>(module, "FixedPointLinear").def(py::init(&make_layer)).def("apply", apply);
}

}  // namespace fastsvdd::bindings
