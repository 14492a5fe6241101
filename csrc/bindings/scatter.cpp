#include "cpu/scatter.h"

#include "bindings/dispatch.h"

namespace fastsvdd::bindings {
namespace {

void add_scatter(Address rows, int64_t count, int64_t width, Address origin, Address weights, Address sum,
                 Address total, Place place) {
  with_isa([&](auto isa) {
    cpu::Scatter<isa>::add({pointer<const float>(rows), count, width}, pointer<const float>(origin),
                           pointer<const float>(weights), pointer<double>(sum), {pointer<double>(total), width, width},
                           context_of(place));
  });
}

}  // namespace

void bind_scatter(py::module_& module) {
  module.def("add_scatter", add_scatter, WithoutGil());
}

}  // namespace fastsvdd::bindings
