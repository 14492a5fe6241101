#include "cpu/scatter.h"

#include "bindings/arrays.h"
#include "cpu/whitening.h"

namespace fastsvdd::bindings {
namespace {

// The last two arrays are added to.
void add_scatter(const Array<float>& rows, const Array<float>& origin, const Array<float>& weights,
                 const py::array& sum, const py::array& total, int threads) {
  const Matrix<const float> matrix = matrix_of(rows);
  const int64_t width = matrix.columns;
  const float *origins = vector_of(origin, width), *row_weights = vector_of(weights, matrix.rows);
  require(sum.size() == width && total.size() == width * width, "the sums do not fit the rows");
  double *sums = exactly<double>(sum).mutable_data(), *totals = exactly<double>(total).mutable_data();
  py::gil_scoped_release release;
  with_isa(
      [&](auto isa) { cpu::Scatter<isa>::add(matrix, origins, row_weights, sums, {totals, width, width}, {threads}); });
}

// The result has up to 15 columns of padding.
Array<float> relu_features(const Array<float>& rows, const Array<float>& units, int threads) {
  const Matrix<const float> matrix = matrix_of(rows), weights = matrix_of(units);
  require(weights.columns == matrix.columns + 1, "the rows do not fit the units");
  Array<float> result({matrix.rows, round_up(weights.rows, 16)});
  const Matrix<float> features{result.mutable_data(), result.shape(0), result.shape(1)};
  {
    py::gil_scoped_release release;
    with_isa([&](auto isa) { cpu::Scatter<isa>::features(matrix, weights, features, {threads}); });
  }
  return result;
}

// Returns whether there is a factor, and its inverse, which is 0 from the row at which the factoring failed.
py::tuple solve_whitening(const Array<double>& covariance, double ridge, int threads) {
  const Matrix<const double> matrix = matrix_of(covariance);
  require(matrix.rows == matrix.columns, "a covariance must be square");
  Array<float> result({matrix.rows, matrix.rows});
  const Matrix<float> inverse{result.mutable_data(), matrix.rows, matrix.rows};
  std::fill_n(inverse.data, result.size(), 0);
  const bool exists = with_isa([&](auto isa) {
    py::gil_scoped_release release;
    return cpu::Whitening<isa>::solve(matrix, ridge, inverse, {threads});
  });
  return py::make_tuple(exists, result);
}

}  // namespace

void bind_scatter(py::module_& module) {
  module.def("add_scatter", add_scatter);
  module.def("solve_whitening", solve_whitening);
  module.def("relu_features", relu_features);
}

}  // namespace fastsvdd::bindings
