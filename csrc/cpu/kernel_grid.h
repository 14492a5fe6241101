// Gaussian sums over crowded rows of one or two columns, in time proportional to rows + support, not rows × support.
//
// A Gaussian is the convolution of two narrower ones, and the trapezoid rule gives that integral almost exactly. So in
// each column, with coordinates in units of a grid's spacing and g going over the whole numbers,
//
//   exp(−a(x − y)²/2) = √(2a/π) Σ exp(−a(x − g)²) exp(−a(g − y)²).
//
// The support's weights are spread on the grid's nodes, and each row gathers from the nodes near it. By Poisson's
// summation formula the rule is off by 2 exp(−π²/2a), and a window of 16 nodes to each side drops terms below
// exp(−256a). At a = π/(16√2) both exponentials are 4 × 10⁻¹⁶, so the sums are as exact as those of float64 values.
#pragma once

#include <bit>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

class KernelGrid {
 public:
  KernelGrid(const Table& table, KernelFunction function, const double* origin)
      : table_(table), function_(function), origin_(origin), depth_(columns_of(table)) {}

  // A scorer for rows of the same table, or nothing if about so many `rows` are quicker by tiles.
  std::unique_ptr<KernelScorer> if_quicker(int64_t rows, Selection support, const double* weights,
                                           Precision precision) {
    if (!suits()) return nullptr;
    const double saved = (precision == Precision::float32 ? 1 : kCostOfFloat64) * rows * support.count -
                         kCostOfRow[depth_ - 1] * (rows + support.count);
    if (places_.empty() && saved > kCostOfPlacing * depth_ * rows_of(table_)) place_rows();
    if (places_.empty() || nodes_ > kMostNodes || saved < kCostOfNode * nodes_) return nullptr;
    return std::make_unique<Spread>(*this, support, weights);
  }

  // The rows along a Z-shaped curve through the grid, if its occupied cells hold many on average. Otherwise nothing.
  std::vector<int64_t> order_if_crowded() {
    const int64_t count = rows_of(table_);
    if (!suits() || count < kFewestToOrder) return {};
    if (places_.empty()) place_rows();
    if (nodes_ > kMostNodes) return {};
    // A key interleaves the bits of a row's coordinates, of which the lowest say where it is within its cell.
    const int bits = 63 / depth_, fine_bits = bits - std::bit_width(uint64_t(kMostNodes));
    std::vector<std::pair<uint64_t, int64_t>> keyed(count);
    for (int64_t row = 0; row < count; ++row) {
      uint64_t key = 0;
      for (int64_t column = 0; column < depth_; ++column) {
        const Place place = places_[row * depth_ + column];
        const auto coordinate = static_cast<uint64_t>(std::ldexp(place.first + place.fraction, fine_bits));
        for (int bit = 0; bit < bits; ++bit) key |= (coordinate >> bit & 1) << (bit * depth_ + column);
      }
      keyed[row] = {key, row};
    }
    std::ranges::sort(keyed);
    std::vector<int64_t> order(count);
    int64_t cells = 1;
    for (int64_t at = 0; at < count; ++at) {
      order[at] = keyed[at].second;
      cells += at > 0 && (keyed[at].first ^ keyed[at - 1].first) >> fine_bits * depth_;
    }
    return count >= kCrowdedCell * cells ? order : std::vector<int64_t>();
  }

 private:
  // With fewer rows in all, or in a cell, the solver gains nothing from their order.
  static constexpr int64_t kFewestToOrder = 2048, kCrowdedCell = 16;
  static constexpr int kMostColumns = 2;  // With three, a window costs as much as 20,000 kernel values.
  static constexpr int kWindow = 32, kVectors = kWindow / kLanes<double>;
  static constexpr double kSharpness = std::numbers::pi / (kWindow / 2 * std::numbers::sqrt2);  // The a above.
  static constexpr double kMostNodes = 1 << 22;                                                 // They take 32 MB.
  // Measured costs, in units of one float32 kernel value in a tile.
  static constexpr double kCostOfRow[kMostColumns] = {30, 300};
  static constexpr double kCostOfFloat64 = 2.5, kCostOfPlacing = 200, kCostOfNode = 2;

  // Where a row lies along one column.
  struct Place {
    int64_t first;    // The first node of its window.
    double fraction;  // How far it is beyond the last node below it.
  };

  class Spread final : public KernelScorer {
   public:
    Spread(const KernelGrid& grid, Selection support, const double* weights) : grid_(grid), values_(grid.nodes_) {
      const double scale = std::pow(2 * kSharpness / std::numbers::pi, grid.depth_ / 2.0);
      for (int64_t row = 0; row < support.count; ++row) {
        grid.each_line(support[row], [&](int64_t node, double factor, const Vector<double>* along) {
          double* line = &values_[node];
          factor *= scale * weights[row];
          for (int at = 0; at < kVectors; ++at, line += kLanes<double>) store(line, load(line) + factor * along[at]);
        });
      }
    }

    void score(const Table&, Selection queries, Exclusions, double* results, Context context) const override {
      const int64_t tile = divide_up(kCostOfTile, kCostOfRow[grid_.depth_ - 1]);
      parallel_tiles(queries.count, tile, threads_for(queries.count, 2 * tile, context), [&](Range part, int) {
        for (int64_t query = part.begin; query < part.end; ++query) {
          Vector<double> total{};
          grid_.each_line(queries[query], [&](int64_t node, double factor, const Vector<double>* along) {
            Vector<double> line{};
            for (int at = 0; at < kVectors; ++at) line += along[at] * load(&values_[node + at * kLanes<double>]);
            total += factor * line;
          });
          results[query] = sum<double>(total);
        }
      });
    }

   private:
    static constexpr int64_t kCostOfTile = 1 << 17;

    const KernelGrid& grid_;
    std::vector<double> values_;
  };

  bool suits() const {
    return function_.kind == KernelFunction::kGaussian && !std::holds_alternative<SparseMatrix>(table_) &&
           depth_ <= kMostColumns;
  }

  // Windows that do not overlap share nothing, however far apart they are. So longer gaps along a column are closed to
  // one window, and a wild row does not blow the grid up.
  void place_rows() {
    const int64_t count = rows_of(table_);
    const double scale = std::sqrt(function_.gamma) * std::sqrt(2 / kSharpness);
    const auto* singles = std::get_if<Matrix<const float>>(&table_);
    std::vector<std::pair<double, int64_t>> sorted(count);
    places_.resize(count * depth_);
    for (int64_t column = 0; column < depth_; ++column) {
      for (int64_t row = 0; row < count; ++row) {
        const double value = singles ? (*singles)[row][column] : std::get<Matrix<const double>>(table_)[row][column];
        sorted[row] = {gaussian_coordinate<double>(value, origin_[column], scale), row};
      }
      std::ranges::sort(sorted, {}, [](auto pair) { return pair.first; });
      int64_t first = 0;
      for (double last = std::floor(sorted[0].first); const auto& [coordinate, row] : sorted) {
        const double below = std::floor(coordinate);
        first += static_cast<int64_t>(std::min<double>(kWindow, below - std::exchange(last, below)));
        places_[row * depth_ + column] = {first, coordinate - below};
      }
      strides_[column] = static_cast<int64_t>(nodes_);
      nodes_ = std::min(nodes_ * (first + kWindow), 2 * kMostNodes);
    }
  }

  // Calls visit(node, factor, along) for each line of a row's window. The row's value at the i-th node from `node` is
  // factor × along[i].
  FASTSVDD_INLINE void each_line(int64_t row, auto visit) const {
    constexpr int lanes = kLanes<double>;
    constexpr double exponent = -kSharpness * std::numbers::log2e;
    Vector<double> factors[kMostColumns][kVectors], offsets;
    for (int lane = 0; lane < lanes; ++lane) offsets[lane] = lane + 1 - kWindow / 2;
    int64_t first = 0;
    for (int64_t column = 0; column < depth_; ++column) {
      const Place place = places_[row * depth_ + column];
      first += place.first * strides_[column];
      // From one vector of a Gaussian's values to the next, the ratios are a geometric series.
      const Vector<double> distance = offsets - place.fraction;
      Vector<double> value = VectorMath<double>::exp2(exponent * distance * distance);
      Vector<double> ratio = VectorMath<double>::exp2(exponent * lanes * (2 * distance + lanes));
      for (Vector<double>& factor : factors[column]) {
        factor = value, value *= ratio, ratio *= std::exp2(2 * exponent * lanes * lanes);
      }
    }
    if (depth_ == 1) return visit(first, 1, factors[0]);
    for (int line = 0; line < kWindow; ++line) {
      visit(first + line * strides_[1], factors[1][line / lanes][line % lanes], factors[0]);
    }
  }

  Table table_;
  KernelFunction function_;
  const double* origin_;
  int64_t depth_, strides_[kMostColumns] = {};
  double nodes_ = 1;
  std::vector<Place> places_;  // For each row and column, once they have been needed.
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
