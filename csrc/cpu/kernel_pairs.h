// The kernel's argument for each pair of a query and a support row, a tile at a time, for each way of storing rows.
//
// A class here holds the support. Its `Tile` is one thread's workspace: `load` takes up to kQueriesAtOnce queries, and
// `arguments` writes their arguments with the panel of support rows that begins at `first`.
#pragma once

#include <vector>

#include "core/kernel.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

constexpr int64_t kQueriesAtOnce = 16 * kTileRows;

template <typename T>
class DensePairs {
 public:
  using Real = T;

  // `origin` is a point among the rows. Only the Gaussian kernel reads it.
  DensePairs(const Table& table, Selection rows, KernelFunction function, const double* origin)
      : gaussian_(function.kind == KernelFunction::kGaussian),
        scale_(function.coordinate_scale()),
        origin_(origin, origin + columns_of(table)),
        panels_(depth(), rows.count),
        squares_(panels_.columns()) {
    PaddedMatrix<T> block(kLanes<T>, depth());
    for (int64_t first = 0; first < rows.count; first += kLanes<T>) {
      const int64_t count = std::min<int64_t>(kLanes<T>, rows.count - first), within = first % Panels<T>::kWidth;
      for (int64_t at = 0; at < count; ++at) squares_[first + at] = read(table, rows[first + at], block[at]);
      copy_transposed<T>(block.view().row_range(0, count).column_range(0, depth()),
                         panels_.panel(first - within).column_range(within, within + count));
    }
  }

  int64_t depth() const { return std::ssize(origin_); }

  // ‖x‖² + ‖y‖² − 2⟨x, y⟩ takes half the arithmetic of differences, but cancels for a query far from the origin. Near
  // queries fill the tile from the top and take that form. Far ones fill it from the bottom.
  class Tile {
   public:
    Tile(const DensePairs& pairs, int64_t most) : pairs_(pairs), queries_(most, pairs.depth()) {}

    void load(const Table& table, Selection rows, Range part) {
      near_ = 0, count_ = part.end - part.begin;
      for (int64_t at = 0, far = count_; at < count_; ++at) {
        const T square = pairs_.read(table, rows[part.begin + at], queries_[near_]);
        const int64_t slot = square <= kFarthestNear ? near_++ : --far;
        if (slot > near_) std::copy_n(queries_[near_], pairs_.depth(), queries_[slot]);
        squares_[slot] = square, query_in_[slot] = at;
      }
    }

    void arguments(int64_t first, Matrix<T> to) const {
      const Matrix<const T> panel = pairs_.panels_.panel(first);
      product(as_is(queries_.view().row_range(0, near_)), panel,
              [to, order = query_in_, own = squares_, others = pairs_.squares_.data() + first,
               factor = T(pairs_.gaussian_ ? 2 : 1)](int64_t slot, int64_t column, Vector<T> dot) {
                store(to[order[slot]] + column, factor * dot - own[slot] - cpu::load(others + column));
              });
      product<SquaredDifference>(as_is(queries_.view().row_range(near_, count_)), panel,
                                 [to, order = query_in_ + near_](int64_t slot, int64_t column, Vector<T> distance) {
                                   store(to[order[slot]] + column, -distance);
                                 });
    }

   private:
    static constexpr T kFarthestNear = sizeof(T) == 4 ? 16 : 256;

    const DensePairs& pairs_;
    PaddedMatrix<T> queries_;
    T squares_[kQueriesAtOnce];
    int64_t query_in_[kQueriesAtOnce];
    int64_t near_ = 0, count_ = 0;
  };

 private:
  // Writes a row's coordinates. Returns their sum of squares for the Gaussian kernel, and 0 for the others.
  T read(const Table& table, int64_t row, T* to) const {
    const auto* singles = std::get_if<Matrix<const float>>(&table);
    return singles ? read((*singles)[row], to) : read(std::get<Matrix<const double>>(table)[row], to);
  }

  template <typename From>
  T read(const From* __restrict from, T* __restrict to) const {
    const int64_t count = depth();
    if (!gaussian_) return std::copy_n(from, count, to), 0;
    const double *origin = origin_.data(), scale = scale_;
    double square = 0;
#pragma omp simd reduction(+ : square)
    for (int64_t at = 0; at < count; ++at) {
      const double coordinate = to[at] = gaussian_coordinate<T>(from[at], origin[at], scale);
      square += coordinate * coordinate;
    }
    return static_cast<T>(square);
  }

  bool gaussian_;
  double scale_;
  std::vector<double> origin_;
  Panels<T> panels_;
  std::vector<T> squares_;
};

// A panel of support rows is made dense in the columns that it uses, and each query's entries pick from those.
class SparsePairs {
 public:
  using Real = double;

  SparsePairs(const Table& table, Selection rows, KernelFunction function, const double*)
      : matrix_(std::get<SparseMatrix>(table)),
        factor_(function.kind == KernelFunction::kGaussian ? std::pow(function.coordinate_scale(), 2) : 0),
        squares_(round_up(rows.count, kWidth)) {
    for (int64_t at = 0, entries = 0; at < rows.count; ++at) {
      rows_.push_back(rows[at]);
      squares_[at] = square(matrix_, rows[at]);
      entries = (at % kWidth ? entries : 0) + matrix_.starts[rows[at] + 1] - matrix_.starts[rows[at]];
      most_entries_ = std::max(most_entries_, entries);
    }
  }

  int64_t depth() const { return 1 + most_entries_ / kWidth; }

  class Tile {
   public:
    Tile(const SparsePairs& pairs, int64_t)
        : pairs_(pairs),
          slot_of_(pairs.matrix_.columns),
          panel_(1 + std::min(pairs.most_entries_, pairs.matrix_.columns), kWidth) {}

    void load(const Table& table, Selection rows, Range part) {
      queries_ = std::get<SparseMatrix>(table), count_ = part.end - part.begin;
      for (int64_t at = 0; at < count_; ++at) squares_[at] = square(queries_, rows_[at] = rows[part.begin + at]);
    }

    void arguments(int64_t first, Matrix<double> to) {
      int32_t slots = 0;  // Slot 0 is the zeros of every column that the panel does not use.
      each_entry(first,
                 [&](int64_t at, int32_t& slot, double value) { panel_[slot = slot ? slot : ++slots][at] = value; });
      for (int64_t query = 0; query < count_; ++query) {
        Vector<double> dots[kWidth / kLanes<double>] = {};
        for (int64_t entry = queries_.starts[rows_[query]]; entry < queries_.starts[rows_[query] + 1]; ++entry) {
          const double* column = panel_[slot_of_[queries_.positions[entry]]];
          for (Vector<double>& dot : dots) dot += queries_.values[entry] * cpu::load(column), column += kLanes<double>;
        }
        std::memcpy(to[query], dots, sizeof dots);
        if (pairs_.factor_ == 0) continue;
        for (int64_t at = 0; at < kWidth; ++at) {
          const double argument = 2 * to[query][at] - squares_[query] - pairs_.squares_[first + at];
          to[query][at] = argument == argument ? pairs_.factor_ * std::min(argument, 0.0) : -INFINITY;
        }
      }
      each_entry(first, [&](int64_t at, int32_t& slot, double) { panel_[slot][at] = 0; });
      each_entry(first, [](int64_t, int32_t& slot, double) { slot = 0; });
    }

   private:
    void each_entry(int64_t first, auto visit) {
      const SparseMatrix& matrix = pairs_.matrix_;
      for (int64_t at = 0; at < std::min(kWidth, std::ssize(pairs_.rows_) - first); ++at) {
        const int64_t row = pairs_.rows_[first + at];
        for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
          visit(at, slot_of_[matrix.positions[entry]], matrix.values[entry]);
        }
      }
    }

    const SparsePairs& pairs_;
    std::vector<int32_t> slot_of_;
    PaddedMatrix<double> panel_;
    SparseMatrix queries_{};
    int64_t count_ = 0, rows_[kQueriesAtOnce];
    double squares_[kQueriesAtOnce];
  };

 private:
  static constexpr int64_t kWidth = Panels<double>::kWidth;

  static double square(SparseMatrix matrix, int64_t row) {
    double total = 0;
    for (int64_t at = matrix.starts[row]; at < matrix.starts[row + 1]; ++at)
      total += matrix.values[at] * matrix.values[at];
    return total;
  }

  SparseMatrix matrix_;  // The caller keeps it alive.
  double factor_;        // γ log₂e for the Gaussian kernel, and otherwise 0.
  std::vector<int64_t> rows_;
  std::vector<double> squares_;
  int64_t most_entries_ = 0;  // Of a panel.
};

// A query's row already holds its kernel values, in float64.
class PrecomputedPairs {
 public:
  using Real = double;

  PrecomputedPairs(const Table&, Selection rows, KernelFunction, const double*) {
    for (int64_t at = 0; at < rows.count; ++at) rows_.push_back(rows[at]);
  }

  int64_t depth() const { return 16; }

  class Tile {
   public:
    Tile(const PrecomputedPairs& pairs, int64_t) : support_(pairs.rows_) {}

    void load(const Table& table, Selection rows, Range part) {
      count_ = part.end - part.begin;
      for (int64_t at = 0; at < count_; ++at)
        queries_[at] = std::get<Matrix<const double>>(table)[rows[part.begin + at]];
    }

    void arguments(int64_t first, Matrix<double> to) const {
      const int64_t width = std::min(Panels<double>::kWidth, std::ssize(support_) - first);
      for (int64_t query = 0; query < count_; ++query) {
        for (int64_t at = 0; at < width; ++at) to[query][at] = queries_[query][support_[first + at]];
      }
    }

   private:
    const std::vector<int64_t>& support_;
    const double* queries_[kQueriesAtOnce];
    int64_t count_ = 0;
  };

 private:
  std::vector<int64_t> rows_;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
