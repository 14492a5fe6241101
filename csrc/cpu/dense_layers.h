// Layers whose weights are packed once for many rows. A row's bits depend neither on its batch nor on its place in it.
#pragma once

#include <bit>
#include <vector>

#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

constexpr int64_t kRowsAtOnce = 8 * kTileRows;  // The most that a layer takes in one call.

// The matrix's rows from the first to the last that is not all zeros.
inline Range rows_in_use(Matrix<const float> matrix) {
  const auto is_empty = [&](int64_t row) {
    return std::all_of(matrix[row], matrix[row] + matrix.columns, [](float value) { return value == 0; });
  };
  Range used{0, matrix.rows};
  while (used.begin < used.end && is_empty(used.end - 1)) --used.end;
  while (used.begin < used.end && is_empty(used.begin)) ++used.begin;
  return used;
}

// A product and a leaky ReLU. Neighbouring outputs that see only a band of the inputs pay only for that band.
class DenseLayer {
 public:
  // `weights` is outputs × inputs. With a `constant`, its last column is for one more input that has that value.
  explicit DenseLayer(Matrix<const float> weights, const float* constant = nullptr)
      : weights_(weights.columns - !!constant, weights.rows), bias_(weights_.columns()) {
    if (constant) {
      --weights.columns;
      for (int64_t row = 0; row < weights.rows; ++row) bias_[row] = *constant * weights[row][weights.columns];
    }
    for (int64_t first = 0; first < weights.rows; first += kPanel) {
      copy_transposed(weights.row_range(first, std::min(first + kPanel, weights.rows)), weights_.panel(first));
      const Matrix<const float> panel = weights_.panel(first);
      const int64_t half = std::min(kPanel / 2, panel.columns);
      const Strip left{first, panel.column_range(0, half)},
          right{first + half, panel.column_range(half, panel.columns)};
      // A whole panel makes the quicker tile, unless its halves see different inputs.
      if (left.inputs.end <= right.inputs.begin) {
        strips_.insert(strips_.end(), {left, right});
      } else {
        strips_.push_back({first, panel});
      }
    }
  }

  // The rows of `output` are padded to whole vectors.
  void apply(Matrix<const float> input, float slope, Matrix<float> output) const {
    for (const auto& [first, weights, inputs] : strips_) {
      product(as_is(input.column_range(inputs.begin, inputs.end)), weights.row_range(inputs.begin, inputs.end),
              [to = output.column_range(first, first + weights.columns), bias = bias_.data() + first, slope](
                  int64_t row, int64_t column, Vector<float> value) {
                store(to[row] + column, leaky_relu(value + load(bias + column), slope));
              });
    }
  }

 private:
  static constexpr int64_t kPanel = Panels<float>::kWidth;

  struct Strip {
    int64_t first;  // Of its outputs.
    Matrix<const float> weights;
    Range inputs = rows_in_use(weights);
  };

  Panels<float> weights_;
  std::vector<float> bias_;
  std::vector<Strip> strips_;
};

// weights × (input − shift), for inputs that are mostly 0, as they are after a ReLU.
//
// It starts from −weights × shift, and adds a column of the weights for each input that is not 0. Every row has other
// such inputs, so no load is shared between rows, as it is in a tile. But a core loads about as many vectors as it can
// multiply, if they are in its first cache. So the weights are cut into patches of that size, and all rows visit a
// patch before any visits the next. The zeros above a triangle get no patches.
class SparseInputLayer {
 public:
  static constexpr int64_t kBlock = 64;  // A word has a bit for each input of a block. Rows are padded to whole blocks.

  SparseInputLayer(Matrix<const float> weights, const float* shift) : start_(round_up(weights.rows, kBlock)) {
    for (int64_t row = 0; row < weights.rows; ++row) {
      double total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t at = 0; at < weights.columns; ++at) total += double{weights[row][at]} * shift[at];
      start_[row] = -total;
    }
    for (int64_t input = 0; input < weights.columns; input += kBlock) {
      const Matrix<const float> block = weights.column_range(input, std::min(input + kBlock, weights.columns));
      std::vector<Patch>& patches = blocks_.emplace_back(Block{input, block.columns, {}}).patches;
      const int64_t top = input ? rows_in_use(block).begin / kBlock * kBlock : 0;  // The first block starts every sum.
      for (int64_t output = top; output < block.rows; output += kWidth) {
        const int64_t width = std::min(kWidth, std::ssize(start_) - output);
        patches.push_back({output, width, {1, kBlock * width}});
        copy_transposed(block.row_range(output, std::min(output + width, block.rows)),
                        {patches.back().weights[0], kBlock, width});
      }
    }
  }

  void apply(Matrix<const float> input, Matrix<float> output) const {
    Matrix<const float> before{start_.data(), input.rows, std::ssize(start_), 0};
    for (const Block& block : blocks_) {
      const Matrix<const float> part = input.column_range(block.first, block.first + kBlock);
      uint64_t nonzero[kRowsAtOnce];
      for (int64_t row = 0; row < part.rows; ++row) {
        uint64_t bits = 0;
        for (int at = 0; at < kBlock; at += kLanes<float>) bits |= lane_bits<float>(load(part[row] + at) != 0) << at;
        nonzero[row] = bits & ~uint64_t{0} >> (kBlock - block.count);
      }
      for (const Patch& patch : block.patches) {
        const auto own = [&](auto sums) { return sums.column_range(patch.first, patch.first + patch.width); };
        const auto add_patch = patch.width == kWidth ? add<kWidth> : add<std::min(kWidth, kBlock)>;
        add_patch(part, nonzero, patch.weights[0], own(before), own(output));
      }
      before = output;
    }
  }

 private:
  static constexpr int64_t kWidth = 8 * kLanes<float>;  // Eight sums in flight keep two multipliers busy.

  struct Patch {
    int64_t first, width;         // Of its outputs.
    PaddedMatrix<float> weights;  // In one row: those of the first input, then those of the second, and so on.
  };

  struct Block {
    int64_t first, count;  // Of its inputs.
    std::vector<Patch> patches;
  };

  template <int64_t width>
  static __attribute__((noinline)) void add(Matrix<const float> input, const uint64_t* nonzero, const float* weights,
                                            Matrix<const float> before, Matrix<float> output) {
    constexpr int lanes = kLanes<float>, vectors = width / lanes;
    for (int64_t row = 0; row < input.rows; ++row) {
      const float* values = input[row];
      Vector<float> sums[vectors];
#pragma GCC unroll 8
      for (int j = 0; j < vectors; ++j) sums[j] = load(before[row] + j * lanes);
      for (uint64_t left = nonzero[row]; left; left &= left - 1) {
        const uint64_t at = static_cast<unsigned>(std::countr_zero(left));
        const Vector<float> value = broadcast(values[at]);
#pragma GCC unroll 8
        for (int j = 0; j < vectors; ++j) sums[j] += value * load(weights + at * width + j * lanes);
      }
#pragma GCC unroll 8
      for (int j = 0; j < vectors; ++j) store(output[row] + j * lanes, sums[j]);
    }
  }

  std::vector<float> start_;
  std::vector<Block> blocks_;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
