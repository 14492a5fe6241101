// How a call from Python finds its code: the element type, the device, and on the CPU the instruction set.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "core/context.h"
#include "cpu/isa.h"

namespace fastsvdd::bindings {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A tensor's data_ptr(), or 0 for none. fastsvdd.ops.native.address has checked what it points to.
using Address = std::uintptr_t;

template <typename T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// (threads, device, stream, scratch), from fastsvdd.ops.native.context.
using Place = std::tuple<int, int, Address, Address>;

inline Context context_of(Place place) {
  return {std::get<0>(place), std::get<1>(place), pointer<void>(std::get<2>(place)), pointer<void>(std::get<3>(place))};
}

// The codes of fastsvdd.ops.native.DTYPES.
enum DType { kFloat32, kFloat64, kFloat16, kBFloat16 };

// Calls body(T{}).
template <typename Body>
void with_dtype(int dtype, Body body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kFloat64) return body(double{});
  throw std::invalid_argument("the CPU code takes float32 and float64");
}

// The best set that this processor has, unless FASTSVDD_ISA names a lower one.
cpu::Isa active_isa();

// Calls body(isa), where `isa` can be a template argument.
template <typename Body>
decltype(auto) with_isa(Body body) {
  using cpu::Isa;
#ifdef __x86_64__
  if (active_isa() == Isa::avx512) return body(std::integral_constant<Isa, Isa::avx512>{});
  if (active_isa() == Isa::avx2) return body(std::integral_constant<Isa, Isa::avx2>{});
#endif
  return body(std::integral_constant<Isa, Isa::baseline>{});
}

// Calls body(Backend<isa, T>{}).
template <template <cpu::Isa, typename> class Backend, typename Body>
void on_cpu(int dtype, Body body) {
  with_dtype(dtype, [&]<typename T>(T) { with_isa([&](auto isa) { body(Backend<decltype(isa)::value, T>{}); }); });
}

}  // namespace fastsvdd::bindings
