#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "core/matrix.h"

namespace fastsvdd::cpu {

// An owned matrix, zero at first, whose rows start on cache lines and are padded to whole ones, so that vector code
// needs no tails. The stride is an odd number of lines: a column then spreads over all of the cache's sets.
template <typename T>
class PaddedMatrix {
 public:
  static constexpr int64_t kLine = 64 / sizeof(T);

  PaddedMatrix(int64_t rows, int64_t columns)
      : view_{nullptr, rows, round_up(columns, kLine), (divide_up(columns, kLine) | 1) * kLine},
        storage_(static_cast<T*>(::operator new(sizeof(T) * rows * view_.stride, kAlignment))) {
    view_.data = storage_.get();
    std::fill_n(view_.data, rows * view_.stride, T(0));
  }

  // The view's columns include the padding.
  Matrix<T> view() { return view_; }
  Matrix<const T> view() const { return view_; }
  T* operator[](int64_t row) { return view_[row]; }
  const T* operator[](int64_t row) const { return view_[row]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  Matrix<T> view_;
  std::unique_ptr<T, Release> storage_;
};

template <typename T>
void copy_rows(Matrix<const T> from, Matrix<T> to) {
  for (int64_t row = 0; row < from.rows; ++row) std::copy_n(from[row], from.columns, to[row]);
}

template <typename T>
void copy_transposed(Matrix<const T> from, Matrix<T> to) {
  constexpr int64_t band = 16;  // Rows read together, so that each write fills a cache line.
  for (int64_t first = 0; first < from.rows; first += band) {
    for (int64_t column = 0; column < from.columns; ++column) {
      for (int64_t row = first; row < std::min(first + band, from.rows); ++row) to[column][row] = from[row][column];
    }
  }
}

}  // namespace fastsvdd::cpu
