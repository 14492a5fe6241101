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
  float slack;        // So much of a ratio is no distance from training, though all of it counts against the baseline.
  bool is_two_sided;  // Low values are anomalous too.
  bool is_steady;     // It shows the level of a channel that was steady in training.
  bool is_shared;     // Other channels take part in it.
};

// The numbers that turn ratios into scores. These defaults are for a new fit, and a model's file holds its own. They
// were chosen on two thirds of the series in benchmarks/test_series.py.
struct Rules {
  // A baseline is the median of the last 16 blocks, so a change becomes the baseline once it fills more than half.
  float block_steps = 64;
  float usual_range = 0.8f;  // Of the ratios within a block. A baseline widens by what it has more.

  // A new machine is not judged for some blocks, and then less severely for a while.
  float warm_up_blocks = 2, warm_up_uncertainty = 3;

  // A fault stays in a long window after it has ended. So whatever shorter windows have seen above `clear_ratio` during
  // a long one is taken off its ratio, `explained` times over. Windows below `short_reach` pass too soon to need that.
  float clear_ratio = 1.5f, explained = 1.5f, short_reach = 16;

  // Channels add to the evidence with what they have above this, so that many quiet ones do not drown one that is not.
  float usual_ratio = 0.7f;

  // An alarm ends when the evidence has stayed below this share of the threshold for two steps.
  float closing_share = 0.9f;

  // A channel has been in an incident of late if it has spent `alarmed_steps` in one. The count fades with each block.
  float alarmed_steps = 8, fading = 0.9f;
};

struct Outputs {
  float* scores;        // A step is in alarm if this exceeds the threshold.
  float* absorbed;      // How far a baseline has moved of late, to where the values still are.
  Matrix<float> blame;  // A row for each channel, and a column for each step.
};

class Alarms {
 public:
  // Evidence that has not let up for a while is multiplied by `lasting_gain`. Then spikes that are normal in one
  // channel, and so raise the threshold, do not hide a steady fault in another.
  Alarms(std::vector<ViewScale> scales, int64_t channels, float lasting_gain, Rules rules);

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
  Rules rules_;
};

}  // namespace fastsvdd::series
