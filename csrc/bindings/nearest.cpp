#include "cpu/nearest.h"

#include <optional>

#include "bindings/arrays.h"

namespace fastsvdd::bindings {
namespace {

Table table_of(py::handle rows) {
  return with_matrix(rows, [](auto matrix) { return Table(matrix); });
}

class Centers {
 public:
  explicit Centers(const py::object& rows) {
    const Table table = table_of(rows);
    columns_ = columns_of(table);
    packed_ = with_isa([&](auto isa) { return cpu::Nearest<isa>::pack(table); });
  }

  py::tuple search(const py::object& rows, const std::optional<Array<int64_t>>& excluded, int threads) const {
    const Table table = table_of(rows);
    require(columns_of(table) == columns_, "the rows and the centres differ in their number of columns");
    const Exclusions ranges = excluded ? matrix_of(*excluded) : Exclusions{};
    require(!excluded || (ranges.rows == rows_of(table) && ranges.columns % 2 == 0),
            "the exclusions do not fit the rows");
    Array<double> distances(rows_of(table));
    Array<int64_t> indices(rows_of(table));
    const Neighbours results{distances.mutable_data(), indices.mutable_data()};
    {
      py::gil_scoped_release release;
      packed_->search(table, ranges, results, {threads});
    }
    return py::make_tuple(distances, indices);
  }

 private:
  int64_t columns_;
  std::unique_ptr<cpu::NearestCenter> packed_;
};

}  // namespace

void bind_nearest(py::module_& module) {
  py::class_<Centers>(module, "Centers").def(py::init<const py::object&>()).def("search", &Centers::search);
}

}  // namespace fastsvdd::bindings
