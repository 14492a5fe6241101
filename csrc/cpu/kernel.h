#pragma once

#include <memory>

#include "core/context.h"
#include "core/smo.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// Σⱼ wⱼ k(x, yⱼ), or for a Gaussian kernel and positive weights its logarithm.
struct Expansion {
  Table table;
  Selection support;
  const double* weights;
  KernelFunction function;
  const double* origin;  // A point among the rows.
  Precision precision;
  bool logarithmic;
  bool reused;  // Whether enough queries will come to repay sorting the support.
};

// Holds a packed copy of an expansion (but only refers to sparse rows). Any number of threads may use it at once, and a
// query's bits never depend on its batch. Queries are stored as the support is: dense or sparse.
class KernelScorer {
 public:
  virtual ~KernelScorer() = default;
  virtual void score(const Table& table, Selection queries, Exclusions excluded, double* results,
                     Context context) const = 0;
};

template <Isa isa>
struct Kernels {
  static std::unique_ptr<KernelScorer> scorer(const Expansion& expansion);
  static std::unique_ptr<Gram> gram(Table table, KernelFunction function, const double* origin, Context context);
};

}  // namespace fastsvdd::cpu
