// A matrix product in 16-bit integers, of which x86 multiplies twice as many at once as of floats.
//
// Each row of both factors is scaled to a length just under 2¹⁵ and rounded. By Cauchy–Schwarz no sum of their products
// can then leave 32 bits. A row's results depend neither on its batch nor on the number of threads.
#pragma once

#include <bit>
#include <vector>

#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

using Pair = int32_t;  // Two neighbours in a row, of 16 bits each.

struct PairProduct {
  static FASTSVDD_INLINE Vector<Pair> of(Vector<Pair> a, Vector<Pair> b) {
#if FASTSVDD_VECTOR_BYTES == 64 && defined(__AVX512BW__)
    return Vector<Pair>(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif FASTSVDD_VECTOR_BYTES == 32
    return Vector<Pair>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__aarch64__)
    const auto left = int16x8_t(a), right = int16x8_t(b);
    return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }
};

// Rows as whole numbers: the left factor.
class RoundedRows {
 public:
  RoundedRows(int64_t rows, int64_t columns) : columns_(columns), pairs_(rows, divide_up(columns, 2)), units_(rows) {}

  // A row that is not finite gets a unit of NaN or infinity, and so gives NaN.
  void set(int64_t row, const float* values) {
    const float unit = units_[row] = length(values) / kLength;
    Pair* __restrict pairs = pairs_[row];
    if (!std::isnormal(unit)) return void(std::fill_n(pairs, divide_up(columns_, 2), 0));
    // Adding 1.5 × 2²³ rounds, and leaves the whole number in the lowest bits.
    const auto whole = [=, scale = 1 / unit](int64_t at) {
      return std::bit_cast<Pair>(values[at] * scale + 0x1.8p23f);
    };
    const int64_t count = columns_ / 2;
    for (int64_t at = 0; at < count; ++at) pairs[at] = (whole(2 * at) & 0xffff) | whole(2 * at + 1) << 16;
    if (columns_ % 2) pairs[count] = whole(columns_ - 1) & 0xffff;
  }

  Matrix<const Pair> pairs(int64_t rows) const { return pairs_.view().row_range(0, rows); }
  const float* units() const { return units_.data(); }  // What a step of 1 is worth in each row.

 private:
  static constexpr float kLength = 32000;  // Rounding adds up to half the root of the number of columns.

  float length(const float* values) const {
    Vector<float> sums[4] = {};
    int64_t at = 0;
    for (; at + 4 * kLanes<float> <= columns_; at += 4 * kLanes<float>) {
      for (int i = 0; i < 4; ++i)
        sums[i] += load(values + at + i * kLanes<float>) * load(values + at + i * kLanes<float>);
    }
    float squares = sum<float>(sums[0] + sums[1] + sums[2] + sums[3]);
    for (; at < columns_; ++at) squares += values[at] * values[at];
    if (squares > 1e-30f && squares < 1e30f) return std::sqrt(squares);
    double exact = 0;  // The squares have left float32's range.
    for (at = 0; at < columns_; ++at) exact += double(values[at]) * values[at];
    return std::sqrt(exact);
  }

  int64_t columns_;
  PaddedMatrix<Pair> pairs_;
  std::vector<float> units_;
};

// The right factor, as outputs × inputs, with a bias for each output.
class RoundedWeights {
 public:
  RoundedWeights(int64_t outputs, int64_t inputs)
      : outputs_(outputs),
        depth_(divide_up(inputs, 2)),
        strips_(divide_up(outputs, kWidth), depth_ * kWidth),
        units_(round_up(outputs, kWidth)),
        bias_(units_.size()),
        rounded_(kWidth, inputs) {}

  // `bias` may be null.
  RoundedWeights(Matrix<const float> weight, const float* bias) : RoundedWeights(weight.rows, weight.columns) {
    set(weight);
    if (bias) std::copy_n(bias, outputs_, bias_.begin());
  }

  void set(Matrix<const float> weight) {
    for (int64_t first = 0; first < outputs_; first += kWidth) {
      const int64_t count = std::min(kWidth, outputs_ - first);
      for (int64_t at = 0; at < count; ++at) rounded_.set(at, weight[first + at]);
      std::copy_n(rounded_.units(), count, &units_[first]);
      copy_transposed<Pair>(rounded_.pairs(count).column_range(0, depth_), {strips_[first / kWidth], depth_, kWidth});
    }
  }

  int64_t outputs() const { return outputs_; }

  // Calls hook(row, column, vector) for each vector of the first `count` rows' outputs, padded to a whole vector.
  template <typename Hook>
  void multiply(const RoundedRows& rows, int64_t count, Hook hook) const {
    for (int64_t first = 0; first < outputs_; first += kWidth) {
      const int64_t width = std::min(kWidth, round_up(outputs_ - first, kLanes<Pair>));
      product<PairProduct>(as_is(rows.pairs(count)), {strips_[first / kWidth], depth_, width, kWidth},
                           [=, row_units = rows.units(), units = &units_[first], bias = &bias_[first]](
                               int64_t row, int64_t at, Vector<Pair> sums) __attribute__((always_inline)) {
                             const Vector<float> scaled =
                                 __builtin_convertvector(sums, Vector<float>) * load(units + at);
                             hook(row, first + at, scaled * row_units[row] + load(bias + at));
                           });
    }
  }

  // The same into a matrix whose rows are padded.
  void multiply_into(const RoundedRows& rows, Matrix<float> results) const {
    multiply(rows, results.rows,
             [=](int64_t row, int64_t at, Vector<float> values) { store(results[row] + at, values); });
  }

 private:
  static constexpr int64_t kWidth = kTileVectors * kLanes<Pair>;  // A tile streams through one contiguous strip.

  int64_t outputs_, depth_;
  PaddedMatrix<Pair> strips_;
  std::vector<float> units_, bias_;
  RoundedRows rounded_;  // Scratch for `set`.
};

// Cuts rows into tiles of nearly the same height, and as many for each thread.
struct RowTiles {
  static constexpr int64_t kMostRows = 8 * kTileRows;  // So many rounded rows stay in the second cache.

  int64_t rows, threads;

  int64_t count() const { return round_up(divide_up(rows, kMostRows), threads); }
  Range operator[](int64_t tile) const { return Worker{int(tile), int(count())}.share(rows, kTileRows); }
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
