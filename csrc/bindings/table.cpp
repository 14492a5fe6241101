// Passes over a table's values: scaling, moments, the check for NaN and infinity, and each row's fingerprint.
#include <algorithm>

#include "bindings/arrays.h"
#include "cpu/table_passes.h"
#include "cpu/table_scaler.h"

namespace fastsvdd::bindings {
namespace {

std::unique_ptr<cpu::TableScaler> make_scaler(const Array<int64_t>& order, const Array<double>& vectors,
                                              const Array<int64_t>& ranked, const Array<float>& curves) {
  using cpu::TableScaling;
  const TableScaling scaling{{order.data(), order.data() + order.size()},
                             matrix_of(vectors),
                             {ranked.data(), ranked.data() + ranked.size()},
                             matrix_of(curves)};
  const int64_t knots_and_slopes = scaling.curves.rows - TableScaling::kTerms;
  require(scaling.vectors.rows == TableScaling::kVectors && scaling.vectors.columns == order.size() &&
              scaling.curves.columns == ranked.size() && knots_and_slopes > 0 && knots_and_slopes % 2 == 1,
          "the scaling has the wrong shape");
  const auto exists = [&](int64_t at) { return 0 <= at && at < scaling.vectors.columns; };
  require(std::ranges::all_of(scaling.order, exists), "a scaled column does not exist");
  require(std::ranges::all_of(scaling.ranked, exists), "a copy's column does not exist");
  return with_isa([&](auto isa) { return cpu::make_table_scaler<isa>(scaling); });
}

py::tuple scale(const cpu::TableScaler& scaler, const py::array& rows, bool clipped, int threads) {
  return with_matrix(rows, [&](auto matrix) {
    require(matrix.columns == scaler.columns(), "the rows do not fit the scaling");
    Array<float> scaled({matrix.rows, scaler.width()});
    Array<double> out_of_range(matrix.rows);
    const Matrix<float> output{scaled.mutable_data(), matrix.rows, scaler.width()};
    double* distances = out_of_range.mutable_data();
    {
      py::gil_scoped_release release;
      scaler.scale(matrix, clipped, output, distances, {threads});
    }
    return py::make_tuple(scaled, out_of_range);
  });
}

// (rows − mean) × inverse_scale in float64, for the kernel methods. Results stop short of overflowing when squared.
py::array standardise(const py::array& rows, const py::array& mean, const py::array& inverse_scale) {
  constexpr double kLargest = 1e100;
  return with_matrix(rows, [&](auto matrix) {
    const double* means = vector_of(exactly<double>(mean), matrix.columns);
    const double* factors = vector_of(exactly<double>(inverse_scale), matrix.columns);
    Array<double> result({matrix.rows, matrix.columns});
    double* scaled = result.mutable_data();
    for (int64_t row = 0; row < matrix.rows; ++row, scaled += matrix.columns) {
#pragma omp simd
      for (int64_t column = 0; column < matrix.columns; ++column) {
        const double value = (matrix[row][column] - means[column]) * factors[column];
        scaled[column] = std::min(kLargest, std::max(-kLargest, value));
      }
    }
    return result;
  });
}

// Calls body(TablePasses<isa, T>{}, matrix).
template <typename Body>
auto with_passes(const py::array& rows, Body body) {
  return with_matrix(rows, [&]<typename T>(Matrix<const T> matrix) {
    return with_isa([&](auto isa) { return body(cpu::TablePasses<decltype(isa)::value, T>{}, matrix); });
  });
}

// For a contiguous array of any shape.
bool all_finite(const py::array& values) {
  const auto check = [&]<typename T>(const T* data) {
    return with_isa(
        [&](auto isa) { return cpu::TablePasses<decltype(isa)::value, T>::all_finite(data, values.size()); });
  };
  if (Array<float>::check_(values)) return check(static_cast<const float*>(values.data()));
  require(Array<double>::check_(values), "a native call expected contiguous float32 or float64 values");
  return check(static_cast<const double*>(values.data()));
}

Array<int64_t> fingerprints(const py::array& rows, const py::array& multipliers) {
  return with_passes(rows, [&](auto passes, auto matrix) {
    Array<int64_t> prints(matrix.rows);
    passes.fingerprints(matrix, vector_of(exactly<int64_t>(multipliers), matrix.columns), prints.mutable_data());
    return prints;
  });
}

uint64_t digest(const py::array& rows, const py::array& multipliers) {
  return with_passes(rows, [&](auto passes, auto matrix) {
    return passes.digest(matrix, vector_of(exactly<int64_t>(multipliers), matrix.columns));
  });
}

py::tuple moments(const py::array& rows, const py::array& shares) {
  return with_passes(rows, [&](auto passes, auto matrix) {
    Array<double> mean(matrix.columns), squares(matrix.rows);
    passes.moments(matrix, vector_of(exactly<double>(shares), matrix.rows), mean.mutable_data(),
                   squares.mutable_data());
    return py::make_tuple(mean, squares);
  });
}

}  // namespace

void bind_table(py::module_& module) {
  module.attr("largest_scaled") = cpu::kLargestScaled;
  module.attr("largest_out_of_range") = cpu::kLargestOutOfRange;
  module.def("standardise", standardise);
  module.def("all_finite", all_finite);
  module.def("fingerprints", fingerprints);
  module.def("digest", digest);
  module.def("moments", moments);
  py::class_<cpu::TableScaler>(module, "TableScaler").def(py::init(&make_scaler)).def("scale", scale);
}

}  // namespace fastsvdd::bindings
