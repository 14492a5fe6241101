#pragma once

#include <memory>

#include "core/context.h"
#include "core/kernel.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// Holds a packed copy of dense centres. Any number of threads may use it at once.
class NearestCenter {
 public:
  virtual ~NearestCenter() = default;

  // Each query's squared distance to its nearest centre, from differences in float64, and that centre. Of several that
  // are equally near it takes the first. With no centre at a finite distance the results are infinity and −1. A NaN in
  // the query, or in any centre, gives NaN and −1.
  virtual void search(const Table& queries, Exclusions excluded, Neighbours results, Context context) const = 0;
};

template <Isa isa>
struct Nearest {
  static std::unique_ptr<NearestCenter> pack(const Table& centers);
};

}  // namespace fastsvdd::cpu
