// A view turns the window of a series that ends at some step into one number. docs/series.md describes the method.
#pragma once

#include <vector>

#include "core/portable.h"

namespace fastsvdd::series {

// The mean of `width` steps of a column, the last of which lies `lag` steps back, times a weight.
struct Term {
  int64_t column, lag, width;
  double weight;
};

struct View {
  // kSum is the sum of the terms. The other two describe the one term's steps by a vector, and measure the distance
  // from it to the nearest centre.
  enum Kind { kSum, kShape, kTexture };

  Kind kind;
  std::vector<Term> terms;
  int64_t stride;  // A power of two. The view is due at each step whose count is a multiple of it.
  double floor;    // Added to a texture's changes before their logarithm is taken.

  int64_t coordinates() const {
    constexpr int64_t kShapePieces = 32, kTexturePieces = 8;
    if (kind == kSum) return 1;
    const int64_t most = kind == kShape ? kShapePieces : kTexturePieces;
    return terms[0].width < most ? terms[0].width : most;
  }
};

// Consecutive steps of one series, after `before` earlier ones.
struct Steps {
  int64_t before, count;

  // How often a view with this stride is due.
  int64_t due(int64_t stride) const { return (before + count) / stride - before / stride; }

  // The first of these steps at which it is.
  int64_t first_due(int64_t stride) const { return stride - 1 - before % stride; }
};

}  // namespace fastsvdd::series
