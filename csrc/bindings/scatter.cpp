#include "cpu/scatter.h"

#include "bindings/dispatch.h"
#include "cpu/whitening.h"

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

void relu_features(Address rows, int64_t count, int64_t columns, Address units, int64_t width, Address features,
                   Place place) {
  with_isa([&](auto isa) {
    cpu::Scatter<isa>::features({pointer<const float>(rows), count, columns},
                                {pointer<const float>(units), width, columns + 1},
                                {pointer<float>(features), count, round_up(width, 16)}, context_of(place));
  });
}

bool solve_whitening(Address scatter, int64_t width, double factor, double ridge, Address inverse, Place place) {
  return with_isa([&](auto isa) {
    return cpu::Whitening<isa>::solve({pointer<const double>(scatter), width, width}, factor, ridge,
                                      {pointer<float>(inverse), width, width}, context_of(place));
  });
}

}  // namespace

void bind_scatter(py::module_& module) {
  module.def("add_scatter", add_scatter, WithoutGil());
  module.def("solve_whitening", solve_whitening, WithoutGil());
  module.def("relu_features", relu_features, WithoutGil());
}

}  // namespace fastsvdd::bindings
