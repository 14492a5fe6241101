#include "cpu/fixed_point.h"

#include <numbers>
#include <numeric>

#include "cpu/fixed_point_product.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kProductsPerThread = 1 << 22;
constexpr int64_t kMostRows = RowTiles::kMostRows;
constexpr float kLog2e = std::numbers::log2e;

// Calls body(rows, scratch) for each tile of rows. Every thread has a scratch of its own, which is made outside the
// parallel region because that may throw.
template <typename Scratch, typename Body>
void for_row_tiles(int64_t rows, std::vector<Scratch>& scratches, Body body) {
  const RowTiles tiles{rows, std::ssize(scratches)};
  parallel_tiles(tiles.count(), 1, tiles.threads, [&](Range tile, int thread) {
    if (const Range part = tiles[tile.begin]; part.begin < part.end) body(part, scratches[thread]);
  });
}

template <typename Scratch>
std::vector<Scratch> one_for_each(int threads, auto... sizes) {
  std::vector<Scratch> scratches;
  for (int thread = 0; thread < threads; ++thread) scratches.emplace_back(sizes...);
  return scratches;
}

class LayerNorm {
 public:
  LayerNorm(Affine weights, float epsilon)
      : scale_(weights.weight[0], weights.weight[0] + weights.weight.columns),
        shift_(weights.bias, weights.bias + weights.weight.columns),
        epsilon_(epsilon) {}

  void apply(const float* row, float* __restrict result) const {
    const int64_t count = std::ssize(scale_);
    float mean = 0, variance = 0;
#pragma omp simd reduction(+ : mean)
    for (int64_t at = 0; at < count; ++at) mean += row[at];
    mean /= count;
#pragma omp simd reduction(+ : variance)
    for (int64_t at = 0; at < count; ++at) variance += (row[at] - mean) * (row[at] - mean);
    const float factor = 1 / std::sqrt(variance / count + epsilon_);
    for (int64_t at = 0; at < count; ++at) result[at] = (row[at] - mean) * factor * scale_[at] + shift_[at];
  }

 private:
  std::vector<float> scale_, shift_;
  float epsilon_;
};

// x Φ(x) within 3e-5, with Φ as the logistic function of a fitted polynomial. Beyond ±7 it is 0 or 1 anyway.
FASTSVDD_INLINE Vector<float> gelu(Vector<float> x) {
  const Vector<float> minus = larger(-larger(x, broadcast(-7.f)), broadcast(-7.f)), square = minus * minus;
  const Vector<float> slope = kLog2e * 1.595016f + square * (kLog2e * 0.0740113f - square * (kLog2e * 0.000703034f));
  return x / (1 + VectorMath<float>::exp2(minus * slope));
}

// One head's attention. Its keys and its values are each the right factor of a product.
class Head {
 public:
  Head(int64_t tokens, int64_t width)
      : tokens_(tokens),
        width_(width),
        keys_(tokens, width),
        values_(width, tokens),
        queries_(kMostRows, width),
        weights_(kMostRows, tokens),
        transposed_(width, tokens),
        logits_(kMostRows, tokens),
        mixed_(kMostRows, width) {}

  void attend(Matrix<const float> queries, Matrix<const float> keys, Matrix<const float> values,
              Matrix<float> results) {
    keys_.set(keys);
    copy_transposed<float>(values, transposed_.view());
    values_.set(transposed_.view());
    for (int64_t first = 0; first < queries.rows; first += kMostRows) {
      const int64_t count = std::min(kMostRows, queries.rows - first);
      float totals[kMostRows];
      for (int64_t row = 0; row < count; ++row) queries_.set(row, queries[first + row]);
      keys_.multiply_into(queries_, logits_.view().row_range(0, count));
      for (int64_t row = 0; row < count; ++row)
        totals[row] = exponentiate(logits_[row]), weights_.set(row, logits_[row]);
      values_.multiply_into(weights_, mixed_.view().row_range(0, count));
      for (int64_t row = 0; row < count; ++row) {
        std::transform(mixed_[row], mixed_[row] + width_, results[first + row],
                       [share = 1 / totals[row]](float value) { return share * value; });
      }
    }
  }

 private:
  // Turns a row of logits into the softmax's numerators, and returns their sum.
  float exponentiate(float* logits) const {
    const int64_t padded = round_up(tokens_, kLanes<float>);
    std::fill(logits + tokens_, logits + padded, -INFINITY);
    Vector<float> largest = load(logits), total{};
    for (int64_t at = 0; at < padded; at += kLanes<float>) largest = larger(largest, load(logits + at));
    const float top = largest_lane<float>(largest), scale = kLog2e / std::sqrt(float(width_));
    for (int64_t at = 0; at < padded; at += kLanes<float>) {
      const Vector<float> numerators = VectorMath<float>::exp2((load(logits + at) - top) * scale);
      store(logits + at, numerators);
      total += numerators;
    }
    return sum<float>(total);
  }

  int64_t tokens_, width_;
  RoundedWeights keys_, values_;
  RoundedRows queries_, weights_;
  PaddedMatrix<float> transposed_, logits_, mixed_;
};

class Block final : public TransformerBlock {
 public:
  explicit Block(const BlockWeights& weights)
      : width_(weights.merge.weight.rows),
        heads_(weights.heads),
        attention_norm_(weights.attention_norm, weights.epsilon),
        dense_norm_(weights.dense_norm, weights.epsilon),
        queries_keys_values_(weights.queries_keys_values.weight, weights.queries_keys_values.bias),
        merge_(weights.merge.weight, weights.merge.bias),
        expand_(weights.expand.weight, weights.expand.bias),
        contract_(weights.contract.weight, weights.contract.bias) {}

  int64_t width() const override { return width_; }

  void apply(Matrix<const float> tokens, Matrix<float> results, Context context) const override {
    const int threads = threads_for(tokens.rows * width_ * width_, kProductsPerThread, context);
    auto scratches = one_for_each<Scratch>(threads, width_, expand_.outputs());
    const auto storage = std::make_unique_for_overwrite<float[]>(tokens.rows * round_up(3 * width_, kLanes<float>));
    const Matrix<float> projected{storage.get(), tokens.rows, round_up(3 * width_, kLanes<float>)};
    for_row_tiles(tokens.rows, scratches, [&](Range part, Scratch& own) {
      round_normalised(attention_norm_, tokens.row_range(part.begin, part.end), own);
      queries_keys_values_.multiply_into(own.rounded, projected.row_range(part.begin, part.end));
    });
    attend(projected, results, threads);
    for_row_tiles(tokens.rows, scratches, [&](Range part, Scratch& own) {
      finish(tokens.row_range(part.begin, part.end), results.row_range(part.begin, part.end), own);
    });
  }

 private:
  struct Scratch {
    Scratch(int64_t width, int64_t hidden_width)
        : rounded(kMostRows, width),
          rounded_hidden(kMostRows, hidden_width),
          sums(kMostRows, width),
          hidden(kMostRows, hidden_width),
          normalised(width) {}
    RoundedRows rounded, rounded_hidden;
    PaddedMatrix<float> sums, hidden;
    std::vector<float> normalised;
  };

  static void round_normalised(const LayerNorm& norm, Matrix<const float> rows, Scratch& own) {
    for (int64_t row = 0; row < rows.rows; ++row) {
      norm.apply(rows[row], own.normalised.data());
      own.rounded.set(row, own.normalised.data());
    }
  }

  // Where the heads do not divide evenly among the threads, each head's queries are split too.
  void attend(Matrix<const float> projected, Matrix<float> results, int threads) const {
    const int64_t head_width = width_ / heads_;
    const int splits = threads / std::gcd<int64_t>(threads, heads_);
    auto scratches = one_for_each<Head>(threads, projected.rows, head_width);
    parallel_tiles(heads_ * splits, 1, threads, [&](Range task, int thread) {
      [[maybe_unused]] FlushSubnormals flush;
      const int64_t first = task.begin / splits * head_width;
      const auto [top, bottom] = Worker{int(task.begin % splits), splits}.share(projected.rows, kTileRows);
      const auto own_columns = [&](auto matrix, int64_t at) {
        return matrix.column_range(at + first, at + first + head_width);
      };
      scratches[thread].attend(own_columns(projected, 0).row_range(top, bottom), own_columns(projected, width_),
                               own_columns(projected, 2 * width_), own_columns(results, 0).row_range(top, bottom));
    });
  }

  // All that follows the attention, whose outputs are in `results` at first.
  void finish(Matrix<const float> tokens, Matrix<float> results, Scratch& own) const {
    const int64_t count = tokens.rows;
    const Matrix<float> sums = own.sums.view().row_range(0, count).column_range(0, width_);
    const auto add = [=](int64_t row, int64_t at, Vector<float> more) {
      store(sums[row] + at, load(sums[row] + at) + more);
    };
    copy_rows(tokens, sums);
    for (int64_t row = 0; row < count; ++row) own.rounded.set(row, results[row]);
    merge_.multiply(own.rounded, count, add);
    round_normalised(dense_norm_, sums, own);
    expand_.multiply_into(own.rounded, own.hidden.view().row_range(0, count));
    for (int64_t row = 0; row < count; ++row) {
      float* hidden = own.hidden[row];
      for (int64_t at = 0, end = expand_.outputs(); at < end; at += kLanes<float>)
        store(hidden + at, gelu(load(hidden + at)));
      own.rounded_hidden.set(row, hidden);
    }
    contract_.multiply(own.rounded_hidden, count, add);
    copy_rows<float>(sums, results);
  }

  int64_t width_, heads_;
  LayerNorm attention_norm_, dense_norm_;
  RoundedWeights queries_keys_values_, merge_, expand_, contract_;
};

}  // namespace

template <Isa isa>
std::unique_ptr<TransformerBlock> FixedPoint<isa>::block(const BlockWeights& weights) {
  return std::make_unique<Block>(weights);
}

template struct FixedPoint<kIsa>;

}  // namespace fastsvdd::cpu
