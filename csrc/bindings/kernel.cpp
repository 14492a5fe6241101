#include "cpu/kernel.h"

#include <algorithm>
#include <optional>

#include "bindings/kernel_function.h"
#include "cuda/kernel.h"

namespace fastsvdd::bindings {
namespace {

// A dense array, or (values, positions, starts, columns) of compressed sparse rows. The object must outlive the table.
Table table_of(const py::object& rows, KernelFunction function) {
  if (function.kind == KernelFunction::kPrecomputed) require(Array<double>::check_(rows), "a kernel matrix is float64");
  if (!py::isinstance<py::tuple>(rows)) return with_matrix(rows, [](auto matrix) { return Table(matrix); });
  const py::tuple parts = rows;
  require(parts.size() == 4 && Array<double>::check_(parts[0]) && Array<int32_t>::check_(parts[1]) &&
              Array<int64_t>::check_(parts[2]),
          "sparse rows have the wrong types");
  const auto [values, positions, starts, columns] =
      parts.cast<std::tuple<Array<double>, Array<int32_t>, Array<int64_t>, int64_t>>();
  const SparseMatrix matrix{values.data(), vector_of(positions, values.size()), starts.data(), starts.size() - 1,
                            columns};
  require(matrix.rows >= 0 && matrix.starts[0] == 0 && matrix.starts[matrix.rows] == values.size() &&
              std::is_sorted(matrix.starts, matrix.starts + starts.size()) &&
              std::all_of(matrix.positions, matrix.positions + values.size(),
                          [&](int32_t at) { return 0 <= at && at < matrix.columns; }),
          "the sparse matrix's indices are damaged");
  return matrix;
}

class Scorer {
 public:
  Scorer(py::object rows, const Array<double>& weights, FunctionFields fields, const Array<double>& origin, bool single,
         bool logarithmic, bool reused)
      : function_(function_of(fields)), logarithmic_(logarithmic) {
    const Table table = table_of(rows, function_);
    require(function_.kind != KernelFunction::kPrecomputed, "a kernel matrix needs no scorer");
    require(!logarithmic || function_.kind == KernelFunction::kGaussian, "only a Gaussian sum has a logarithm");
    if ((sparse_ = std::holds_alternative<SparseMatrix>(table))) sparse_rows_ = rows;
    columns_ = columns_of(table);
    const cpu::Expansion expansion{table,
                                   {nullptr, rows_of(table)},
                                   vector_of(weights, rows_of(table)),
                                   function_,
                                   vector_of(origin, columns_),
                                   single ? Precision::float32 : Precision::float64,
                                   logarithmic,
                                   reused};
    scorer_ = with_isa([&](auto isa) { return cpu::Kernels<isa>::scorer(expansion); });
  }

  Array<double> score(const py::object& rows, const std::optional<Array<int64_t>>& excluded, int threads) const {
    const Table table = table_of(rows, function_);
    require(columns_of(table) == columns_ && std::holds_alternative<SparseMatrix>(table) == sparse_,
            "the rows do not fit the model");
    const Exclusions ranges = excluded ? matrix_of(*excluded) : Exclusions{};
    require(!excluded || (logarithmic_ && ranges.rows == rows_of(table) && ranges.columns % 2 == 0),
            "the exclusions do not fit the rows");
    Array<double> results(rows_of(table));
    double* output = results.mutable_data();
    {
      py::gil_scoped_release release;
      scorer_->score(table, {nullptr, rows_of(table)}, ranges, output, {threads});
    }
    return results;
  }

 private:
  KernelFunction function_;
  bool logarithmic_, sparse_;
  int64_t columns_;
  py::object sparse_rows_;
  std::unique_ptr<cpu::KernelScorer> scorer_;
};

// (tolerance, least curvature, float32 error, largest working set, most steps)
using SettingsFields = std::tuple<double, double, double, int64_t, int64_t>;

// `vectors` holds the linear term, the upper bounds and the kernel's diagonal, and perhaps then α and the gradient to
// start from. Returns (α, gradient, violation, steps).
py::tuple solve(Gram& gram, int64_t size, const Array<double>& vectors, double total, SettingsFields fields,
                const py::function& poll) {
  const Matrix<const double> given = matrix_of(vectors);
  const auto [tolerance, least_curvature, float32_error, largest_working_set, most_steps] = fields;
  require(
      size > 0 && (given.rows == 3 || given.rows == 5) && given.columns == size && largest_working_set >= 2 &&
          total > 0 &&
          std::all_of(given[1], given[1] + size, [](double upper) { return upper > 0 && std::isfinite(upper); }) &&
          std::all_of(given.data, given.data + given.rows * size, [](double value) { return std::isfinite(value); }),
      "the dual problem is malformed");
  const auto poll_with_gil = [&] {
    py::gil_scoped_acquire acquire;
    poll();
  };
  const SolverSettings settings{tolerance,           least_curvature, float32_error,
                                largest_working_set, most_steps,      poll_with_gil};
  DualSolution solution;
  {
    py::gil_scoped_release release;
    DualProblem problem{size, given[0], given[1], given[2], total};
    if (given.rows == 5) problem.first_alpha = given[3], problem.first_gradient = given[4];
    solution = solve_dual(gram, problem, settings);
  }
  return py::make_tuple(Array<double>(size, solution.alpha.data()), Array<double>(size, solution.gradient.data()),
                        solution.violation, solution.steps);
}

py::tuple solve_rows(const py::object& rows, FunctionFields function_fields, const Array<double>& origin,
                     const Array<double>& vectors, double total, SettingsFields settings, const py::function& poll,
                     Place place) {
  const KernelFunction function = function_of(function_fields);
  const Table table = table_of(rows, function);
  const Context context = context_of(place);
  require(function.kind != KernelFunction::kPrecomputed || rows_of(table) == columns_of(table),
          "a kernel matrix is square");
  const double* point = vector_of(origin, columns_of(table));
  std::unique_ptr<Gram> gram;
#ifdef FASTSVDD_CUDA
  if (context.on_cuda()) gram = cuda::make_gram(table, function, point, context);
#endif
  if (!gram) gram = with_isa([&](auto isa) { return cpu::Kernels<isa>::gram(table, function, point, context); });
  return solve(*gram, rows_of(table), vectors, total, settings, poll);
}

}  // namespace

void bind_kernel(py::module_& module) {
  py::class_<Scorer>(module, "KernelScorer")
      .def(py::init<py::object, const Array<double>&, FunctionFields, const Array<double>&, bool, bool, bool>())
      .def("score", &Scorer::score);
  module.def("solve_dual", solve_rows);
}

}  // namespace fastsvdd::bindings
