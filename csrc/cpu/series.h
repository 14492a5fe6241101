#pragma once

#include <span>

#include "core/series_view.h"
#include "cpu/nearest.h"

namespace fastsvdd::cpu {

// A column's gaps of up to `longest` steps are bridged. A window is judged if at most `share` of it is bridged.
struct Bridging {
  int64_t longest;
  double share;
};

struct SeriesViews {
  std::vector<series::View> views;
  std::vector<std::unique_ptr<NearestCenter>> centers;  // For each view. A sum has none.
  std::vector<Bridging> bridging;                       // For each column.
};

template <Isa isa>
struct Series {
  // Writes a row of coordinates for each window. `ends` holds the windows' last steps.
  static void describe(Matrix<const double> steps, std::span<const Bridging> bridging, const series::View& view,
                       std::span<const int64_t> ends, float* coordinates);

  // Writes the values of each view in turn, at those of the `fresh` steps where it is due. They are the last rows of
  // `steps`, and the rows before them are history.
  static void measure(const SeriesViews& model, Matrix<const double> steps, series::Steps fresh, float* values,
                      Context context);
};

}  // namespace fastsvdd::cpu
