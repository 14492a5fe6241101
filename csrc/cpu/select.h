#pragma once

#include "core/context.h"
#include "core/portable.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

template <Isa isa, typename T>
struct Select {
  // The value that has `rank` others before it in descending order, or NaN if any value is NaN.
  static T largest(const T* values, int64_t count, int64_t rank, Context context);

  // The same, on one thread and without allocating, by reordering `values`.
  static T largest_in_place(T* values, int64_t count, int64_t rank);
};

}  // namespace fastsvdd::cpu
