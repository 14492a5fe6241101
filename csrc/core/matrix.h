#pragma once

#include <type_traits>

#include "core/portable.h"

namespace fastsvdd {

// A view of a row-major matrix. It owns nothing.
template <typename T>
struct Matrix {
  T* data;
  int64_t rows;
  int64_t columns;
  int64_t stride = columns;  // Elements from one row to the next.

  FASTSVDD_HOST_DEVICE T* operator[](int64_t row) const { return data + row * stride; }

  FASTSVDD_HOST_DEVICE Matrix row_range(int64_t begin, int64_t end) const {
    return {data + begin * stride, end - begin, columns, stride};
  }

  FASTSVDD_HOST_DEVICE Matrix column_range(int64_t begin, int64_t end) const {
    return {data + begin, rows, end - begin, stride};
  }

  template <typename U = T>
    requires(!std::is_const_v<U>)
  FASTSVDD_HOST_DEVICE operator Matrix<const U>() const {
    return {data, rows, columns, stride};
  }
};

}  // namespace fastsvdd
