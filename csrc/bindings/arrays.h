// NumPy arguments. Calls that run only on the CPU take these in place of addresses: pybind11 checks their type and
// layout, and for a single row that is far quicker than making tensors.
#pragma once

#include <pybind11/numpy.h>

#include "bindings/dispatch.h"
#include "core/matrix.h"

namespace fastsvdd::bindings {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The array as it is, which is quicker than asking NumPy whether it must be converted.
template <typename T>
Array<T> exactly(py::handle array) {
  require(Array<T>::check_(array), "a native call got an array of the wrong type or layout");
  return py::reinterpret_borrow<Array<T>>(array);
}

template <typename T>
Matrix<const T> matrix_of(const Array<T>& array) {
  require(array.ndim() == 2, "a native call expected a matrix");
  return {array.data(), array.shape(0), array.shape(1)};
}

template <typename T>
const T* vector_of(const Array<T>& array, int64_t size) {
  require(array.ndim() == 1 && array.shape(0) == size, "a native call got a vector of the wrong length");
  return array.data();
}

// Calls body(Matrix<const float>) or body(Matrix<const double>).
template <typename Body>
auto with_matrix(py::handle array, Body body) {
  if (Array<float>::check_(array)) return body(matrix_of(py::reinterpret_borrow<Array<float>>(array)));
  require(Array<double>::check_(array), "a native call expected contiguous float32 or float64 rows");
  return body(matrix_of(py::reinterpret_borrow<Array<double>>(array)));
}

}  // namespace fastsvdd::bindings
