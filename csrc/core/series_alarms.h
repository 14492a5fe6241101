// Turns the values of a series' views into a score that looks only back, one step after another.
#pragma once

#include <span>

#include "core/matrix.h"
#include "core/series_view.h"

namespace fastsvdd::series {

// How one view's values count. Its ratio is (value − middle) × gain, which is about 1 at the edge of normal data.
struct ViewScale {
  int64_t channel, reach, stride;
  double middle, gain;
  bool is_two_sided;  // Low values are anomalous too.
  bool is_steady;     // It shows the level of a channel that was steady in training.
  bool is_shared;     // Other channels take part in it.
};

struct Outputs {
  float* scores;        // A step is in alarm if this exceeds the threshold.
  float* lasting;       // The evidence that has not let up for a while.
  Matrix<float> blame;  // A row for each channel, and a column for each step.
};

class Alarms {
 public:
  // Lasting evidence is multiplied by `lasting_gain`. Then spikes that are normal in one channel, and so raise the
  // threshold, do not hide a steady fault in another.
  Alarms(std::vector<ViewScale> scales, int64_t channels, float lasting_gain);

  // The floats of a series' state. All are zero at its start.
  int64_t state_size() const;

  // How many values the views have for these steps.
  int64_t value_count(Steps steps) const;

  int64_t channels() const { return std::ssize(views_of_); }

  // `values` holds each view's in turn. A new machine is one that training never saw: its first blocks are not
  // judged, and become its baseline.
  void score(const float* values, Steps steps, bool is_new_machine, float threshold, float* state,
             Outputs outputs) const;

 private:
  std::vector<ViewScale> scales_;
  std::vector<std::vector<int64_t>> views_of_;  // For each channel, in order of reach.
  float lasting_gain_;
};

}  // namespace fastsvdd::series
