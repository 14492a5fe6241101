// Cheap bounds on squared distances, which rule out most centres before any exact distance is computed.
//
// ‖x − y‖² = ‖x‖² + ‖y‖² − 2‖x‖‖y‖ cos θ. The cosine comes from a matrix product of the rows' directions in a short
// format. If it is off by at most c, the distance is off by at most 2c‖x‖‖y‖ ≤ c(‖x‖² + ‖y‖²).
#pragma once

#include <limits>
#include <vector>

#include "cpu/panels.h"
#include "cpu/product.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// Directions in float32.
struct FloatDirections {
  using Word = float;
  using Term = Multiplication;
  static constexpr double kLength = 1;

  static int64_t words(int64_t columns) { return columns; }
  static double error(int64_t columns) { return columns * 0x1p-23; }

  static void write(const double* from, int64_t columns, double scale, Word* to) {
    for (int64_t at = 0; at < columns; ++at) to[at] = static_cast<float>(from[at] * scale);
  }
};

#ifdef __x86_64__
// Directions in 16-bit integers, two to a word. One instruction multiplies twice as many of these as of float32.
struct ShortDirections {
  using Word = int32_t;
  static constexpr double kLength = 32767;  // The product of two such directions fits in 31 bits.

  struct Term {
    template <typename V>
    static FASTSVDD_INLINE V of(V a, V b) {
#if FASTSVDD_VECTOR_BYTES == 16
      return V(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif FASTSVDD_VECTOR_BYTES == 32
      return V(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__AVX512BW__)
      return V(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
      return (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
    }
  };

  static int64_t words(int64_t columns) { return divide_up(columns, 2); }

  // Rounding moves each coordinate by at most a half, and so each direction by at most `moved` of its length.
  static double error(int64_t columns) {
    const double moved = std::sqrt(columns) / 2 / kLength;
    return moved * (2 + moved);
  }

  static void write(const double* from, int64_t columns, double scale, Word* to) {
    using Short [[gnu::may_alias]] = int16_t;
    Short* shorts = reinterpret_cast<Short*>(to);
    // The conversion drops the fraction, which rounds down once the offset has made the number positive.
    constexpr int offset = 1 << 16;
    for (int64_t at = 0; at < columns; ++at) shorts[at] = static_cast<int>(from[at] * scale + (offset + 0.5)) - offset;
  }
};
#endif

// Rows come centred and scaled, so that no centre is longer than 1. The bounds leave out the query's own ‖x‖², which is
// the same for every centre.
template <typename Directions>
class DistanceBounds {
 public:
  using Word = typename Directions::Word;
  static constexpr int64_t kWidth = Panels<Word>::kWidth;

  // Beyond this squared length, float32 could overflow.
  static constexpr double kLongest = 1e30;

  struct Row {
    float length;  // What its direction is multiplied by.
    float slack;   // Its part of the distance between a lower bound and an upper one.
  };

  // read(row, coordinates) writes a centre, and returns its squared length.
  DistanceBounds(int64_t count, int64_t columns, auto read)
      : columns_(columns),
        error_(Directions::error(columns) + kArithmeticError),
        panels_(words(), round_up(count, kWidth)),
        lengths_(panels_.columns()),
        squares_(panels_.columns(), INFINITY),
        slacks_(panels_.columns()) {
    std::vector<double> coordinates(columns);
    PaddedMatrix<Word> block(kWidth, words());
    for (int64_t first = 0; first < count; first += kWidth) {
      const int64_t end = std::min(first + kWidth, count);
      for (int64_t row = first; row < end; ++row) {
        const double square = read(row, coordinates.data());
        const Row center = write(coordinates.data(), square, block[row - first]);
        lengths_[row] = 2 * center.length, slacks_[row] = center.slack;
        squares_[row] = square <= kLongest ? square * (1 - error_) : -std::numeric_limits<float>::max();
      }
      copy_transposed<Word>(block.view().row_range(0, end - first).column_range(0, words()), panels_.panel(first));
    }
  }

  int64_t words() const { return Directions::words(columns_); }

  // Writes a row's direction. A row that is too long, or not finite, gets bounds that rule nothing out.
  Row write(const double* coordinates, double square, Word* direction) const {
    if (!(square <= kLongest)) return std::fill_n(direction, words(), 0), Row{0, INFINITY};
    const double length = std::sqrt(square) / Directions::kLength;
    Directions::write(coordinates, columns_, square > kShortest * kShortest ? 1 / length : 0, direction);
    return {static_cast<float>(length), static_cast<float>(2 * error_ * square + kShortest)};
  }

  // Lower bounds for the panel of centres that begins at `first`, given the queries' directions and lengths. A row of
  // `bounds` has kWidth of them, and padding gives infinity.
  void lower(Matrix<const Word> directions, const float* lengths, int64_t first, float* bounds) const {
    product<typename Directions::Term>(
        as_is(directions), panels_.panel(first),
        [bounds, lengths, squares = squares_.data() + first, others = lengths_.data() + first](
            int64_t row, int64_t column, Vector<Word> sum) {
          const Vector<float> product = __builtin_convertvector(sum, Vector<float>) * load(others + column);
          store(bounds + row * kWidth + column, load(squares + column) - product * lengths[row]);
        });
  }

  // An upper bound is the lower one plus this and the query's slack.
  FASTSVDD_INLINE Vector<float> slack(int64_t first) const { return load(slacks_.data() + first); }

 private:
  static constexpr double kArithmeticError = 0x1p-20;  // For the few operations in float32 after the product.
  static constexpr double kShortest = 1e-30;           // For whatever underflows in them.

  int64_t columns_;
  double error_;
  Panels<Word> panels_;
  std::vector<float> lengths_, squares_, slacks_;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
