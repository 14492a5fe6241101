#pragma once

#include "cpu/padded_matrix.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// The right factor of a product, cut into panels of columns. Each panel is contiguous, so a product streams through it.
template <typename T>
class Panels {
 public:
  static constexpr int64_t kWidth = 256 / sizeof(T);

  Panels(int64_t depth, int64_t columns)
      : depth_(depth), columns_(round_up(columns, kLanes<T>)), values_(divide_up(columns, kWidth) * depth, kWidth) {}

  // With the padding to whole vectors.
  int64_t columns() const { return columns_; }

  // The panel that begins at `first`, a multiple of the width.
  Matrix<T> panel(int64_t first) { return cut(values_.view(), first); }
  Matrix<const T> panel(int64_t first) const { return cut(values_.view(), first); }

 private:
  template <typename U>
  Matrix<U> cut(Matrix<U> all, int64_t first) const {
    const int64_t top = first / kWidth * depth_;
    return all.row_range(top, top + depth_).column_range(0, std::min(kWidth, columns_ - first));
  }

  int64_t depth_, columns_;
  PaddedMatrix<T> values_;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
