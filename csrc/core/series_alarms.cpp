#include "core/series_alarms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace fastsvdd::series {
namespace {

// The numbers in this file were chosen on two thirds of the series in benchmarks/test_series.py.

constexpr float kLargestRatio = 1e9f;  // Its square, summed over the channels, fits a float.

// A baseline is the median of the last blocks, so a change becomes the baseline once it fills more than half of them.
constexpr int kBlockSteps = 64, kBlocks = 16, kWarmUpBlocks = 2;
constexpr float kWarmUpUncertainty = 3;

// A fault stays in a long window after it has ended. So whatever shorter windows have seen above kClearRatio during a
// long one is taken off its ratio, kExplained times over. Windows below kShortReach pass too soon to need that.
constexpr float kClearRatio = 1.5f, kExplained = 1.5f;
constexpr int64_t kShortReach = 16;

// Channels add to the evidence with what they have above this, so that many quiet ones do not drown one that is not.
constexpr float kUsualRatio = 0.7f;
constexpr int kLastingSteps = 24;

// An alarm ends when the evidence has stayed below this share of the threshold for kQuietSteps steps.
constexpr float kClosingShare = 0.9f;
constexpr int kQuietSteps = 2;

// A channel has been in an incident of late if it has spent kAlarmedSteps steps in one. The count fades with each
// block.
constexpr float kAlarmedSteps = 8, kFading = 0.9f;

// Of two middle values, the one nearer to zero, so that a tie changes nothing.
float cautious_median(std::array<float, kBlocks> values, int count) {
  std::sort(values.begin(), values.begin() + count);
  const float low = values[(count - 1) / 2], high = values[count / 2];
  return std::abs(low) < std::abs(high) ? low : high;
}

// What a view has usually shown of late. A ratio is anomalous only if it is far from this and from training too.
struct Baseline {
  float center, extra_width;
  float lowest, highest, has_values;                // Of the block in progress.
  float blocks;                                     // How many have been seen, up to kBlocks.
  std::array<float, kBlocks> middles, half_ranges;  // The newest first.

  float departure(float ratio, bool is_two_sided) const {
    const float from_center = (ratio - center) / (1 + extra_width);
    return is_two_sided ? std::min(std::abs(ratio), std::abs(from_center)) : std::min(ratio, from_center);
  }

  void add(float ratio) {
    lowest = has_values ? std::min(lowest, ratio) : ratio;
    highest = has_values ? std::max(highest, ratio) : ratio;
    has_values = 1;
  }

  // A known machine starts with blocks of zeros, which stand for training.
  void end_block(bool is_new_machine) {
    if (!has_values) return;
    std::shift_right(middles.begin(), middles.end(), 1);
    std::shift_right(half_ranges.begin(), half_ranges.end(), 1);
    middles[0] = (highest + lowest) / 2, half_ranges[0] = (highest - lowest) / 2;
    has_values = 0, blocks = std::min<float>(blocks + 1, kBlocks);

    const int count = is_new_machine ? std::clamp<int>(blocks, 1, kBlocks) : kBlocks;
    center = cautious_median(middles, count);
    std::array<float, kBlocks> deviations;
    std::ranges::transform(middles, deviations.begin(), [&](float middle) { return std::abs(middle - center); });
    // The width covers the spread within blocks and between them. On a ramp, the second is twice the centre's lag.
    const float within = 2 * cautious_median(half_ranges, count) - 0.8f;
    const float between = 4 * cautious_median(deviations, count);
    extra_width = std::max(0.f, within + between - 1);
  }
};

struct ViewState {
  float ratio;                     // Held until the view is next due.
  float shorter_peak, older_peak;  // Of the shorter views, in this stretch of the view's reach and in the one before.
  Baseline baseline;
};

struct ChannelState {
  float drift, has_drifted, alarmed_steps;
};

// The last values of something.
template <int size>
struct Recent {
  std::array<float, size> values;

  void put(int64_t step, float value) { values[step % size] = value; }
  float least() const { return std::ranges::min(values); }
  float most() const { return std::ranges::max(values); }
};

struct SeriesState {
  float score;
  Recent<kLastingSteps> joined;
  Recent<kQuietSteps> evidence;

  // A score is the highest threshold at which the step would be in alarm. So one score serves every rate.
  float next_score(int64_t step, float found) {
    evidence.put(step, found);
    return score = std::max(found, std::min(score, evidence.most() / kClosingShare));
  }
};

// One channel's views, as they go through the steps of a call.
class Channel {
 public:
  struct Part {
    const ViewScale* scale;
    ViewState* state;
    const float* next_value;
  };

  Channel(std::vector<Part> parts, ChannelState& state, bool is_new_machine, float threshold)
      : parts_(std::move(parts)), state_(state), is_new_machine_(is_new_machine), threshold_(threshold) {}

  // The channel's evidence at its `count`-th step, and its blame, in which the evidence that is its own counts more.
  std::pair<float, float> step(int64_t count) {
    float evidence = state_.drift, own = state_.drift, shorter = 0, so_far = 0;
    int64_t reach = 0;
    for (Part& part : parts_) {
      const ViewScale& scale = *part.scale;
      ViewState& state = *part.state;
      if (scale.reach > reach) shorter = so_far, reach = scale.reach;
      if ((count & (scale.stride - 1)) == 0) read(part);
      so_far = std::max(so_far, state.ratio);
      float unexplained = state.ratio;
      if (reach >= kShortReach) {
        if ((count & (reach - 1)) == 0) state.older_peak = std::exchange(state.shorter_peak, 0);
        state.shorter_peak = std::max(state.shorter_peak, shorter);
        unexplained -= kExplained * (std::max({state.shorter_peak, state.older_peak, kClearRatio}) - kClearRatio);
      }
      evidence = std::max(evidence, unexplained);
      own = std::max(own, scale.is_shared ? 0 : unexplained);
    }
    state_.alarmed_steps += evidence > kClosingShare * threshold_;
    if (count % kBlockSteps == 0) end_block();
    return {evidence, (2 * evidence + own) / 3};
  }

 private:
  void read(Part& part) const {
    const float value = *part.next_value++;
    Baseline& baseline = part.state->baseline;
    part.state->ratio = 0;
    if (std::isnan(value)) return;
    const float ratio =
        std::clamp<float>((value - part.scale->middle) * part.scale->gain, -kLargestRatio, kLargestRatio);
    if (!is_new_machine_ || baseline.blocks >= kWarmUpBlocks) {
      // The fewer blocks a new machine has shown, the less its baseline is trusted.
      const float uncertainty = is_new_machine_ ? 1 + kWarmUpUncertainty / baseline.blocks : 1;
      part.state->ratio = baseline.departure(ratio, part.scale->is_two_sided) / uncertainty;
    }
    baseline.add(ratio);
  }

  // A baseline can follow a slow drift unnoticed. So a steady channel's level is evidence for one block, when its
  // baseline first passes the threshold without having raised an incident, and again only after it has been back.
  void end_block() {
    float moved = 0;
    for (Part& part : parts_) {
      part.state->baseline.end_block(is_new_machine_);
      if (part.scale->is_steady) moved = std::max(moved, std::abs(part.state->baseline.center));
    }
    const bool is_unreported = !state_.has_drifted && state_.alarmed_steps < kAlarmedSteps && !is_new_machine_;
    state_.drift = moved > threshold_ && is_unreported ? moved : 0;
    state_.alarmed_steps *= kFading;
    if (moved > threshold_) state_.has_drifted = 1;
    if (moved < threshold_ / 4) state_.has_drifted = 0;
  }

  std::vector<Part> parts_;
  ChannelState& state_;
  bool is_new_machine_;
  float threshold_;
};

}  // namespace

Alarms::Alarms(std::vector<ViewScale> scales, int64_t channels, float lasting_gain)
    : scales_(std::move(scales)), views_of_(channels), lasting_gain_(lasting_gain) {
  for (int64_t at = 0; at < std::ssize(scales_); ++at) {
    if (scales_[at].gain > 0) views_of_[scales_[at].channel].push_back(at);
  }
  for (auto& own : views_of_) std::ranges::stable_sort(own, {}, [&](int64_t at) { return scales_[at].reach; });
}

int64_t Alarms::state_size() const {
  return (sizeof(SeriesState) + views_of_.size() * sizeof(ChannelState) + scales_.size() * sizeof(ViewState)) /
         sizeof(float);
}

int64_t Alarms::value_count(Steps steps) const {
  int64_t total = 0;
  for (const ViewScale& scale : scales_) total += steps.due(scale.stride);
  return total;
}

void Alarms::score(const float* values, Steps steps, bool is_new_machine, float threshold, float* state,
                   Outputs outputs) const {
  auto* series = reinterpret_cast<SeriesState*>(state);
  auto* channel_states = reinterpret_cast<ChannelState*>(series + 1);
  auto* view_states = reinterpret_cast<ViewState*>(channel_states + channels());
  std::vector<const float*> starts;
  for (const ViewScale& scale : scales_) starts.push_back(std::exchange(values, values + steps.due(scale.stride)));

  float* squares = outputs.scores;
  std::fill_n(squares, steps.count, 0.f);
  for (int64_t at = 0; at < channels(); ++at) {
    std::vector<Channel::Part> parts;
    for (const int64_t own : views_of_[at]) parts.push_back({&scales_[own], view_states + own, starts[own]});
    Channel channel(std::move(parts), channel_states[at], is_new_machine, threshold);
    for (int64_t step = 0; step < steps.count; ++step) {
      const auto [evidence, blame] = channel.step(steps.before + step + 1);
      const float unusual = std::max(0.f, evidence - kUsualRatio);
      squares[step] += unusual * unusual;
      outputs.blame[at][step] = blame;
    }
  }

  for (int64_t step = 0; step < steps.count; ++step) {
    const float joined = kUsualRatio + std::sqrt(squares[step]);
    series->joined.put(steps.before + step, joined);
    const float lasting = outputs.lasting[step] = series->joined.least();
    outputs.scores[step] = series->next_score(steps.before + step, std::max(joined, lasting * lasting_gain_));
  }
}

}  // namespace fastsvdd::series
