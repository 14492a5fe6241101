#pragma once

#include "cuda/kernel.h"

namespace fastsvdd::cuda {

// Each query's nearest centre and its squared distance, or −1 and infinity if none is at a finite distance. All
// pointers are to the device's memory. There are fewer than 2³¹ centres.
template <typename T>
void find_nearest(Pairs<T> pairs, Neighbours results, Context context);

}  // namespace fastsvdd::cuda
