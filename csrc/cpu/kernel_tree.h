// Sums of a narrow Gaussian kernel in few dimensions, where most of the support is too far from a query to count.
//
// The support is sorted into a k-d tree. A query skips a box at squared distance D once W × 2⁻ᴰ ≤ ε × (its sum so far),
// where W is the weight of the whole support. Whatever it skips then adds up to at most ε of its sum, and ε is the
// rounding error of one T.
#pragma once

#include <bit>
#include <optional>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

template <typename T>
class KernelTree final : public KernelScorer {
 public:
  // A tree for the expansion, or nothing where tiles are quicker. That depends on the support alone.
  static std::unique_ptr<KernelTree> if_quicker(const Expansion& given) {
    const int64_t count = given.support.count;
    const bool suits = given.function.kind == KernelFunction::kGaussian &&
                       !std::holds_alternative<SparseMatrix>(given.table) && columns_of(given.table) <= kMostColumns &&
                       kFewestRows <= count && count <= std::numeric_limits<int32_t>::max() &&
                       std::all_of(given.weights, given.weights + count, [](double weight) { return weight > 0; });
    if (!suits) return nullptr;
    auto tree = std::make_unique<KernelTree>(given);
    // Boxes take in several times as many rows as lie near, and a row costs twice as much here as in a tile.
    const bool quicker =
        tree->share_of_near_pairs(given) < 0.15 && tree->build(given) && tree->share_visited(given) < 0.4;
    return quicker ? std::move(tree) : nullptr;
  }

  explicit KernelTree(const Expansion& given)
      : columns_(columns_of(given.table)),
        leaf_rows_(std::clamp<int64_t>(std::bit_floor<uint64_t>(given.support.count / kFewestLeaves), kSmallestLeaf,
                                       kLargestLeaf)),
        logarithmic_(given.logarithmic),
        scale_(given.function.coordinate_scale()),
        origin_(given.origin, given.origin + columns_) {}

  void score(const Table& table, Selection queries, Exclusions excluded, double* results,
             Context context) const override {
    // Neighbouring queries read the same leaves, so they go one after another.
    std::vector<std::pair<int32_t, int64_t>> order(queries.count);
    for (int64_t at = 0; at < queries.count; ++at) order[at] = {home_of(read(table, queries[at])), at};
    std::ranges::sort(order);
    const int threads = threads_for(queries.count, 2 * kQueriesAtOnce, context);
    parallel_tiles(queries.count, kQueriesAtOnce, threads, [&](Range part, int) {
      [[maybe_unused]] FlushSubnormals flush;
      for (int64_t at = part.begin; at < part.end; ++at) {
        const int64_t query = order[at].second;
        const double log = sum(read(table, queries[query]), excluded.row_range(query, query + 1)).log;
        results[query] = logarithmic_ ? log + std::log(unit_) : std::exp(log) * unit_;
      }
    });
  }

 private:
  static constexpr int64_t kMostColumns = 16, kFewestRows = 8192, kQueriesAtOnce = 64, kProbes = 32;
  // Going from one leaf to the next costs as much as a hundred rows, but a larger box holds more rows that are too far.
  static constexpr int64_t kSmallestLeaf = 128, kLargestLeaf = 512, kFewestLeaves = 512;
  static constexpr int kBits = std::numeric_limits<T>::digits;

  using Point = std::array<T, kMostColumns>;  // Zero beyond the columns.

  // A node's children are the next node and `right`. A leaf has none.
  struct Node {
    Point low, high;
    int32_t right, leaf;
  };

  struct Sum {
    double log;
    int64_t leaves;  // That were visited.
  };

  Point read(const Table& table, int64_t row) const {
    Point point{};
    const auto* singles = std::get_if<Matrix<const float>>(&table);
    for (int64_t at = 0; at < columns_; ++at) {
      const double value = singles ? (*singles)[row][at] : std::get<Matrix<const double>>(table)[row][at];
      point[at] = gaussian_coordinate<T>(value, origin_[at], scale_);
    }
    return point;
  }

  Point probe(const Expansion& given, int64_t at, int64_t probes) const {
    return read(given.table, given.support[(2 * at + 1) * given.support.count / (2 * probes)]);
  }

  double share_of_near_pairs(const Expansion& given) const {
    Point probes[4 * kProbes];
    int64_t near = 0;
    for (int64_t at = 0; at < 4 * kProbes; ++at) {
      probes[at] = probe(given, at, 4 * kProbes);
      for (int64_t other = 0; other < at; ++other) {
        near += squared_difference(probes[at].data(), probes[other].data(), kMostColumns) < kBits;
      }
    }
    return near / (2.0 * kProbes * (4 * kProbes - 1));
  }

  double share_visited(const Expansion& given) const {
    int64_t leaves = 0;
    for (int64_t at = 0; at < kProbes; ++at) leaves += sum(probe(given, at, kProbes), {}).leaves;
    return static_cast<double>(leaves * leaf_rows_) / (kProbes * given.support.count);
  }

  // Returns false if a row has a NaN, which cannot be sorted.
  bool build(const Expansion& given) {
    const int64_t count = given.support.count, leaves = divide_up(count, leaf_rows_);
    std::vector<T> coordinates(count * columns_);
    for (int64_t at = 0; at < count; ++at) {
      std::copy_n(read(given.table, given.support[at]).begin(), columns_, coordinates.begin() + at * columns_);
    }
    if (std::ranges::any_of(coordinates, [](T value) { return std::isnan(value); })) return false;

    const Matrix<const T> rows{coordinates.data(), count, columns_};
    std::vector<std::pair<T, int32_t>> keyed(count);
    for (int32_t at = 0; at < count; ++at) keyed[at].second = at;
    split(rows, keyed, 0, count);

    // Weights are relative to the largest, so that float32 holds them whatever their scale.
    unit_ = *std::max_element(given.weights, given.weights + count);
    double weight = 0;
    leaves_.emplace(leaves * (columns_ + 1), leaf_rows_);
    positions_.resize(leaves * leaf_rows_);
    for (int64_t at = 0; at < leaves * leaf_rows_; ++at) {
      const int32_t position = positions_[at] = keyed[std::min(at, count - 1)].second;
      const int64_t top = at / leaf_rows_ * (columns_ + 1);
      const double own = at < count ? given.weights[position] / unit_ : 0;
      for (int64_t column = 0; column < columns_; ++column)
        (*leaves_)[top + column][at % leaf_rows_] = rows[position][column];
      (*leaves_)[top + columns_][at % leaf_rows_] = std::log2(own);
      weight += own;
    }
    reach_ = std::log2(weight) + kBits;
    return true;
  }

  // Adds the nodes of a run of rows, which it sorts. It cuts across the widest column, between whole leaves.
  void split(Matrix<const T> rows, std::vector<std::pair<T, int32_t>>& keyed, int64_t begin, int64_t end) {
    const size_t self = nodes_.size();
    const bool is_leaf = end - begin <= leaf_rows_;
    // A sample shows well enough which column is widest, and the true box then comes from the children.
    Node node{{}, {}, 0, static_cast<int32_t>(begin / leaf_rows_)};
    for (int64_t at = begin; at < end; at += divide_up(end - begin, leaf_rows_)) {
      for (int64_t column = 0; column < columns_; ++column) {
        const T value = rows[keyed[at].second][column];
        node.low[column] = at == begin ? value : std::min(node.low[column], value);
        node.high[column] = at == begin ? value : std::max(node.high[column], value);
      }
    }
    nodes_.push_back(node);
    if (is_leaf) return;

    int64_t widest = 0;
    for (int64_t column = 1; column < columns_; ++column) {
      if (node.high[column] - node.low[column] > node.high[widest] - node.low[widest]) widest = column;
    }
    for (int64_t at = begin; at < end; ++at) keyed[at].first = rows[keyed[at].second][widest];
    const int64_t middle = begin + divide_up(end - begin, leaf_rows_) / 2 * leaf_rows_;
    std::nth_element(keyed.begin() + begin, keyed.begin() + middle, keyed.begin() + end,
                     [](auto a, auto b) { return a.first < b.first; });
    split(rows, keyed, begin, middle);
    node.right = nodes_.size();
    split(rows, keyed, middle, end);
    for (int64_t column = 0; column < columns_; ++column) {
      node.low[column] = std::min(nodes_[self + 1].low[column], nodes_[node.right].low[column]);
      node.high[column] = std::max(nodes_[self + 1].high[column], nodes_[node.right].high[column]);
    }
    nodes_[self] = node;
  }

  // The squared distance from a point to a node's box.
  FASTSVDD_INLINE T gap(const Point& point, int32_t node) const {
    Vector<T> squares{};
    for (int64_t at = 0; at < columns_; at += kLanes<T>) {
      const Vector<T> own = load(&point[at]);
      const Vector<T> outside =
          larger(larger(load(&nodes_[node].low[at]) - own, own - load(&nodes_[node].high[at])), Vector<T>{});
      squares += outside * outside;
    }
    return cpu::sum<T>(squares);
  }

  int32_t home_of(const Point& point) const {
    int32_t node = 0;
    while (const int32_t right = nodes_[node].right) node = gap(point, right) < gap(point, node + 1) ? right : node + 1;
    return node;
  }

  // `excluded` has one row, or no columns.
  Sum sum(const Point& point, Exclusions excluded) const {
    struct Visit {
      int32_t node;
      T gap;
    } stack[std::numeric_limits<int32_t>::digits + 1] = {{0, 0}};
    LogTotal<T> total;
    int64_t leaves = 0;
    T farthest = INFINITY;
    for (int waiting = 1; waiting > 0;) {
      const Visit visit = stack[--waiting];
      if (visit.gap > farthest) continue;
      if (const int32_t right = nodes_[visit.node].right) {
        Visit near{visit.node + 1, gap(point, visit.node + 1)}, far{right, gap(point, right)};
        if (far.gap < near.gap) std::swap(near, far);
        stack[waiting++] = far, stack[waiting++] = near;
        continue;
      }
      add_leaf(point, nodes_[visit.node].leaf, excluded, total);
      // A logarithm costs as much as a leaf, and the sum soon stops growing.
      if (++leaves <= 4 || leaves % 16 == 0) farthest = reach_ - total.natural_log() * std::numbers::log2e;
    }
    return {total.natural_log(), leaves};
  }

  FASTSVDD_INLINE void add_leaf(const Point& point, int64_t leaf, Exclusions excluded, LogTotal<T>& total) const {
    constexpr int kVectors = 8;
    const Matrix<const T> rows = leaves_->view().row_range(leaf * (columns_ + 1), (leaf + 1) * (columns_ + 1));
    const T* log_weights = rows[columns_];
    T kept[kLargestLeaf];
    for (int64_t range = 0; range < excluded.columns; range += 2, log_weights = kept) {
      const int64_t begin = excluded.data[range], end = excluded.data[range + 1];
      const int32_t* positions = &positions_[leaf * leaf_rows_];
      for (int at = 0; at < leaf_rows_; ++at) {
        kept[at] = ((begin <= positions[at]) & (positions[at] < end)) ? T(-INFINITY) : log_weights[at];
      }
    }
    for (int first = 0; first < leaf_rows_; first += kVectors * kLanes<T>) {
      Vector<T> exponents[kVectors];
#pragma GCC unroll 8
      for (int at = 0; at < kVectors; ++at) exponents[at] = load(log_weights + first + at * kLanes<T>);
      for (int64_t column = 0; column < columns_; ++column) {
#pragma GCC unroll 8
        for (int at = 0; at < kVectors; ++at) {
          const Vector<T> difference = point[column] - load(rows[column] + first + at * kLanes<T>);
          exponents[at] -= difference * difference;
        }
      }
      total.add_powers(exponents);
    }
  }

  int64_t columns_, leaf_rows_;
  bool logarithmic_;
  double scale_;
  std::vector<double> origin_;
  double unit_ = 1;
  double reach_ = 0;  // log₂(W/ε).
  std::vector<Node> nodes_;
  std::optional<PaddedMatrix<T>> leaves_;  // For each leaf, a row for each column, and then one of log₂ weights.
  std::vector<int32_t> positions_;         // Of the sorted rows in the support.
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
