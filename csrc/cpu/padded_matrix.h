#pragma once

#include <algorithm>
#include <memory>

#include "core/matrix.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// An owned matrix, zero at first, whose rows start on cache lines and are padded to whole ones, so that vector code
// needs no tails. A long stride is an odd number of lines, so that a column spreads over all of the cache's sets.
template <typename T>
class PaddedMatrix {
 public:
  static constexpr int64_t kLine = 64 / sizeof(T);

  PaddedMatrix(int64_t rows, int64_t columns)
      : view_{nullptr, rows, round_up(columns, kLine), (divide_up(columns, kLine) | (columns > 64)) * kLine},
        storage_(new T[rows * view_.stride + kLine]) {
    // An aligned allocation would take several times as long, which a single row notices.
    view_.data = storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % 64 / sizeof(T);
    std::fill_n(view_.data, rows * view_.stride, T(0));
  }

  // The view's columns include the padding.
  Matrix<T> view() { return view_; }
  Matrix<const T> view() const { return view_; }
  T* operator[](int64_t row) { return view_[row]; }
  const T* operator[](int64_t row) const { return view_[row]; }

 private:
  Matrix<T> view_;
  std::unique_ptr<T[]> storage_;
};

template <typename T>
void copy_rows(Matrix<const T> from, Matrix<T> to) {
  for (int64_t row = 0; row < from.rows; ++row) std::copy_n(from[row], from.columns, to[row]);
}

template <typename T>
void copy_transposed(Matrix<const T> from, Matrix<T> to) {
  constexpr int lanes = kLanes<T>;
  const int64_t whole_rows = from.rows / lanes * lanes, whole_columns = from.columns / lanes * lanes;
  for (int64_t row = 0; row < whole_rows; row += lanes) {
    for (int64_t column = 0; column < whole_columns; column += lanes) {
      Vector<T> square[lanes];
      for (int i = 0; i < lanes; ++i) square[i] = load(from[row + i] + column);
      transpose<T>(square);
      for (int i = 0; i < lanes; ++i) store(to[column + i] + row, square[i]);
    }
  }
  for (int64_t row = 0; row < from.rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < from.columns; ++column) {
      to[column][row] = from[row][column];
    }
  }
}

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
