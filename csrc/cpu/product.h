// The matrix product that all dense CPU code shares. It holds a tile of the result in registers and hands each finished
// vector to a hook, so whatever follows the product (an activation, Adam, a reduction) costs no pass over memory.
#pragma once

#include "core/matrix.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// The left factor. It is read one element at a time, so its transpose is free.
template <typename T>
struct Factor {
  const T* data;
  int64_t rows;
  int64_t row_step, depth_step;
};

template <typename T>
Factor<std::remove_const_t<T>> as_is(Matrix<T> matrix) {
  return {matrix.data, matrix.rows, matrix.stride, 1};
}

template <typename T>
Factor<std::remove_const_t<T>> transposed(Matrix<T> matrix) {
  return {matrix.data, matrix.columns, 1, matrix.stride};
}

// What is summed over the depth.
struct Multiplication {
  static FASTSVDD_INLINE auto of(auto a, auto b) { return a * b; }
};

struct SquaredDifference {
  static FASTSVDD_INLINE auto of(auto a, auto b) { return (a - b) * (a - b); }
};

// A tile fills three quarters of the vector registers: 16 of them on x86, and 32 with AVX-512 or on Arm.
constexpr int kTileRows = 6;
#if FASTSVDD_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif

template <typename Term, int rows, int vectors, typename T, typename Hook>
FASTSVDD_INLINE void product_tile(Factor<T> a, Matrix<const T> b, int64_t row, int64_t column, Hook& hook) {
  Vector<T> sums[rows][vectors] = {};
  const T* left = a.data + row * a.row_step;
  const T* right = b.data + column;
  for (int64_t depth = b.rows; depth > 0; --depth, left += a.depth_step, right += b.stride) {
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      const Vector<T> element = broadcast(left[i * a.row_step]);
#pragma GCC unroll 8
      for (int j = 0; j < vectors; ++j) sums[i][j] += Term::of(element, load(right + j * kLanes<T>));
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < vectors; ++j) hook(row + i, column + j * kLanes<T>, sums[i][j]);
  }
}

// Covers `band`, a multiple of `rows`, with tiles of `vectors` vectors, and the columns left over with narrower ones.
template <typename Term, int rows, int vectors, typename T, typename Hook>
__attribute__((noinline)) void product_band(Factor<T> a, Matrix<const T> b, int64_t begin, int64_t end, int64_t column,
                                            Hook hook) {
  constexpr int width = vectors * kLanes<T>;
  for (; column + width <= b.columns; column += width) {
    for (int64_t row = begin; row < end; row += rows) product_tile<Term, rows, vectors>(a, b, row, column, hook);
  }
  if constexpr (vectors > 1) {
    if (column < b.columns) product_band<Term, rows, vectors / 2>(a, b, begin, end, column, hook);
  }
}

// Calls hook(row, column, vector) once for each vector of a × b, a row's in order of column. The depth is b.rows, and
// b.columns is a multiple of the lanes. Every element is summed in order of depth, whatever tile it falls in, so a row
// gives the same bits alone as in a batch. The hook is copied: capture by value, which keeps its state in registers.
template <typename Term = Multiplication, typename T, typename Hook>
void product(Factor<T> a, std::type_identity_t<Matrix<const T>> b, Hook hook) {
  int64_t row = a.rows / kTileRows * kTileRows;
  if (row > 0) product_band<Term, kTileRows, kTileVectors>(a, b, 0, row, 0, hook);
  // Fewer rows take wider tiles, to keep as many sums in flight.
  if (const int64_t end = a.rows / 2 * 2; row < end) product_band<Term, 2, 4>(a, b, row, end, 0, hook);
  if (a.rows % 2) product_band<Term, 1, 8>(a, b, a.rows - 1, a.rows, 0, hook);
}

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
