#pragma once

#include "cuda/kernel.h"

namespace fastsvdd::cuda {

// All pointers are to the device's memory. There are fewer than 2³¹ centres.
template <typename T>
struct Nearest {
  // Each query's nearest centre, or −1 if none is at a finite distance, and how much farther the second nearest is.
  static void choose(Pairs<T> pairs, Exclusions excluded, int64_t* indices, T* leads, Context context);

  // Writes the squared distances to the centres that `results` names.
  static void measure(Matrix<const T> queries, Matrix<const T> centers, Neighbours results, Context context);
};

}  // namespace fastsvdd::cuda
