// Describes windows of a series. Every number comes from its own window alone, with no running sum, so it has the same
// bits however the series is cut into calls.
#pragma once

#include <algorithm>

#include "cpu/series.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu::inline FASTSVDD_ISA {

// One column, with its short gaps bridged by straight lines.
class BridgedColumn {
 public:
  BridgedColumn() = default;

  BridgedColumn(Matrix<const double> steps, int64_t column, Bridging bridging)
      : values_(steps.rows), share_(bridging.share) {
    bool has_gap = false;
    for (int64_t at = 0; at < steps.rows; ++at) has_gap |= std::isnan(values_[at] = steps[at][column]);
    if (has_gap) bridge(bridging.longest);
  }

  bool is_observed(int64_t step) const { return missing(step, step + 1) == 0; }

  // The `count` values that end at `last`, or null if too many of them were not observed. A long gap stays NaN.
  const double* ending_at(int64_t last, int64_t count) const {
    const int64_t first = last + 1 - count;
    return first < 0 || missing(first, last + 1) > share_ * count ? nullptr : values_.data() + first;
  }

 private:
  int64_t missing(int64_t begin, int64_t end) const {
    return missing_before_.empty() ? 0 : missing_before_[end] - missing_before_[begin];
  }

  void bridge(int64_t longest) {
    missing_before_.resize(values_.size() + 1);
    for (int64_t at = 0, seen = -1; at < std::ssize(values_); ++at) {
      const bool is_missing = std::isnan(values_[at]);
      missing_before_[at + 1] = missing_before_[at] + is_missing;
      if (is_missing) continue;
      if (seen >= 0 && at - seen - 1 <= longest) {
        for (int64_t gap = seen + 1; gap < at; ++gap) {
          values_[gap] = values_[seen] + (values_[at] - values_[seen]) * (gap - seen) / (at - seen);
        }
      }
      seen = at;
    }
  }

  std::vector<double> values_;
  std::vector<int64_t> missing_before_;  // Empty for a column without gaps.
  double share_ = 0;
};

class Windows {
 public:
  // Reads only the columns that the views use.
  Windows(Matrix<const double> steps, std::span<const Bridging> bridging, std::span<const series::View> views)
      : columns_(steps.columns) {
    std::vector<bool> is_read(steps.columns);
    for (const series::View& view : views) {
      for (const series::Term& term : view.terms) {
        if (!is_read[term.column]) columns_[term.column] = BridgedColumn(steps, term.column, bridging[term.column]);
        is_read[term.column] = true;
      }
    }
  }

  // Writes the view's coordinates for the window that ends at `last`. They are NaN where data is missing.
  void describe(const series::View& view, int64_t last, float* to) const {
    if (!try_describing(view, last, to)) std::fill_n(to, view.coordinates(), NAN);
  }

 private:
  bool try_describing(const series::View& view, int64_t last, float* to) const {
    // A bridge needs a later value. So a window ends at an observed step, which may be up to a stride earlier.
    const auto is_observed = [&](const series::Term& term) { return columns_[term.column].is_observed(last); };
    for (const int64_t earliest = std::max<int64_t>(last + 1 - view.stride, 0);
         !std::ranges::all_of(view.terms, is_observed);) {
      if (--last < earliest) return false;
    }
    if (view.kind == series::View::kSum) {
      double total = 0;
      for (const series::Term& term : view.terms) {
        const double* values = columns_[term.column].ending_at(last - term.lag, term.width);
        if (!values) return false;
        total += term.weight * mean(term.width, [=](int64_t at) { return values[at]; });
      }
      *to = total;
      return true;
    }
    const series::Term& term = view.terms[0];
    const bool is_shape = view.kind == series::View::kShape;
    const double* values = columns_[term.column].ending_at(last, term.width + !is_shape);
    if (!values) return false;
    const int64_t pieces = view.coordinates(), length = term.width / pieces;
    is_shape ? shape(values, pieces, length, to) : texture(values, pieces, length, view.floor, to);
    return true;
  }

  // The means of equal pieces, minus the window's own mean.
  static void shape(const double* values, int64_t pieces, int64_t length, float* to) {
    const double level = mean(pieces * length, [=](int64_t at) { return values[at]; });
    if (length == 1) {
      for (int64_t at = 0; at < pieces; ++at) to[at] = values[at] - level;
      return;
    }
    for (int64_t piece = 0; piece < pieces; ++piece, values += length) {
      to[piece] = mean(length, [=](int64_t at) { return values[at]; }) - level;
    }
  }

  // The logarithm of each piece's mean change from one step to the next. It shows noise and stuck sensors.
  static void texture(const double* values, int64_t pieces, int64_t length, double floor, float* to) {
    for (int64_t piece = 0; piece < pieces; ++piece, values += length) {
      const float change = floor + mean(length, [=](int64_t at) { return std::abs(values[at + 1] - values[at]); });
      to[piece] = std::log(change);
    }
  }

  static FASTSVDD_INLINE double mean(int64_t count, auto value) {
    if (count == 1) return value(0);
    double total = 0;
#pragma omp simd reduction(+ : total) simdlen(4)
    for (int64_t at = 0; at < count; ++at) total += value(at);
    return total / count;
  }

  std::vector<BridgedColumn> columns_;
};

}  // namespace fastsvdd::cpu::inline FASTSVDD_ISA
