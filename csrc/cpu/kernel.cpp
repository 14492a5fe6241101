#include "cpu/kernel.h"

#include <span>

#include "cpu/kernel_grid.h"
#include "cpu/kernel_tiles.h"
#include "cpu/kernel_tree.h"
#include "cpu/pages.h"
#include "cpu/working_set.h"

namespace fastsvdd::cpu {
namespace {

template <typename Tiles>
class PackedExpansion final : public KernelScorer {
 public:
  explicit PackedExpansion(const Expansion& given)
      : tiles_(given.table, given.support, given.function, given.origin),
        logarithmic_(given.logarithmic),
        weights_(tiles_.padded(), logarithmic_ ? -INFINITY : 0) {
    // Weights are relative to the largest, so that float32 holds them whatever their scale.
    for (int64_t at = 0; at < given.support.count; ++at) unit_ = std::max(unit_, std::abs(given.weights[at]));
    for (int64_t at = 0; at < given.support.count; ++at) {
      const double weight = given.weights[at] / unit_;
      weights_[at] = logarithmic_ ? std::log2(weight) : weight;
    }
  }

  void score(const Table& table, Selection queries, Exclusions excluded, double* results,
             Context context) const override {
    if (logarithmic_) {
      tiles_.log_sum(table, queries, weights_.data(), excluded, results, context);
      std::for_each_n(results, queries.count, [shift = std::log(unit_)](double& result) { result += shift; });
    } else {
      tiles_.sum(table, queries, weights_.data(), results, context);
      std::for_each_n(results, queries.count, [this](double& result) { result *= unit_; });
    }
  }

 private:
  Tiles tiles_;
  bool logarithmic_;
  std::vector<typename Tiles::T> weights_;
  double unit_ = std::numeric_limits<double>::min();
};

class TiledGram final : public Gram {
 public:
  TiledGram(Table table, KernelFunction function, const double* origin, Context context)
      : table_(table), function_(function), origin_(origin), context_(context), grid_(table, function, origin) {}

  void multiply(Selection rows, Selection columns, const double* weights, Precision precision, double* sums) override {
    // A long pass comes in several calls with the same columns, which are packed once.
    const bool same = last_.scorer && precision == last_.precision &&
                      std::ranges::equal(last_.columns, std::span(columns.index, columns.count)) &&
                      std::ranges::equal(last_.weights, std::span(weights, columns.count));
    if (!same) {
      const bool is_long = rows.count * columns.count >= entries_between_polls();  // More rows will follow.
      last_ = {{columns.index, columns.index + columns.count},
               {weights, weights + columns.count},
               precision,
               grid_.if_quicker(is_long ? rows_of(table_) : rows.count, columns, weights, precision)};
    }
    if (!last_.scorer) {
      last_.scorer = Kernels<kIsa>::scorer({table_, columns, weights, function_, origin_, precision, false, true});
    }
    last_.scorer->score(table_, rows, {}, sums, context_);
  }

  int64_t optimise(Selection rows, WorkingSet set, Precision precision) override {
    return with_tiles(table_, function_, precision, [&]<typename Tiles>(std::type_identity<Tiles>) {
      using T = typename Tiles::T;
      const Tiles tiles(table_, rows, function_, origin_);
      const int64_t stride = tiles.padded() + PaddedMatrix<T>::kLine;
      const Matrix<T> matrix{static_cast<T*>(cache(sizeof(T) * rows.count * stride)), rows.count, tiles.padded(),
                             stride};
      tiles.fill(table_, rows, matrix, context_);
      return optimise_working_set<T>(matrix, set);
    });
  }

  std::vector<int64_t> order_if_crowded() override { return grid_.order_if_crowded(); }

  int64_t entries_between_polls() const override {
    const auto* sparse = std::get_if<SparseMatrix>(&table_);
    const int64_t depth = sparse ? 4 * sparse->starts[sparse->rows] / sparse->rows : columns_of(table_);
    return (int64_t{1} << 32) / (function_.kind == KernelFunction::kPrecomputed ? 64 : depth + 16);
  }

 private:
  // Kept from round to round, because fresh pages cost more than the kernel values that go into them.
  void* cache(size_t bytes) {
    if (bytes > cache_bytes_) {
      cache_.reset();
      cache_bytes_ = 2 * bytes;  // Pages that stay untouched take no memory.
      cache_.reset(::operator new(cache_bytes_, kAlignment));
      prefer_huge_pages(cache_.get(), cache_bytes_);
    }
    return cache_.get();
  }

  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

  struct Packed {
    std::vector<int64_t> columns;
    std::vector<double> weights;
    Precision precision;
    std::unique_ptr<KernelScorer> scorer;
  };

  Packed last_{};
  Table table_;
  KernelFunction function_;
  const double* origin_;
  Context context_;
  KernelGrid grid_;
  std::unique_ptr<void, Release> cache_;
  size_t cache_bytes_ = 0;
};

}  // namespace

template <Isa isa>
std::unique_ptr<KernelScorer> Kernels<isa>::scorer(const Expansion& expansion) {
  if (expansion.reused && expansion.precision == Precision::float32) {
    if (auto tree = KernelTree<float>::if_quicker(expansion)) return tree;
  } else if (expansion.reused) {
    if (auto tree = KernelTree<double>::if_quicker(expansion)) return tree;
  }
  return with_tiles(expansion.table, expansion.function, expansion.precision,
                    [&]<typename Tiles>(std::type_identity<Tiles>) -> std::unique_ptr<KernelScorer> {
                      return std::make_unique<PackedExpansion<Tiles>>(expansion);
                    });
}

template <Isa isa>
std::unique_ptr<Gram> Kernels<isa>::gram(Table table, KernelFunction function, const double* origin, Context context) {
  return std::make_unique<TiledGram>(table, function, origin, context);
}

template struct Kernels<kIsa>;

}  // namespace fastsvdd::cpu
