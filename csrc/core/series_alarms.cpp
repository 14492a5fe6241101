#include "core/series_alarms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace fastsvdd::series {
namespace {

constexpr float kLargestRatio = 1e9f;  // Its square, summed over the channels, fits a float.

// These fix the layout of a series' state, so they are part of the format of a saved model and of a saved watch.
constexpr int kBlocks = 16, kLastingSteps = 24, kQuietSteps = 2;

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

  float departure(float ratio, const ViewScale& scale) const {
    const float from_center = (ratio - center) / (1 + extra_width);
    if (!scale.is_two_sided) return std::min(ratio, from_center);
    return std::min(std::abs(ratio) - scale.slack, std::abs(from_center));
  }

  // How far the centre has followed a change from which no value of the latest block has come back. The oldest block
  // is from before it.
  float absorbed(bool is_new_machine) const {
    const float oldest = middles[count(is_new_machine) - 1];
    return std::min({std::abs(center), std::abs(center - oldest), std::max(lowest - oldest, oldest - highest)});
  }

  int count(bool is_new_machine) const { return is_new_machine ? std::clamp<int>(blocks, 1, kBlocks) : kBlocks; }

  void add(float ratio) {
    lowest = has_values ? std::min(lowest, ratio) : ratio;
    highest = has_values ? std::max(highest, ratio) : ratio;
    has_values = 1;
  }

  // A known machine starts with blocks of zeros, which stand for training.
  void end_block(bool is_new_machine, float usual_range) {
    if (!has_values) return;
    std::shift_right(middles.begin(), middles.end(), 1);
    std::shift_right(half_ranges.begin(), half_ranges.end(), 1);
    middles[0] = (highest + lowest) / 2, half_ranges[0] = (highest - lowest) / 2;
    has_values = 0, blocks = std::min<float>(blocks + 1, kBlocks);

    const int count = this->count(is_new_machine);
    center = cautious_median(middles, count);
    std::array<float, kBlocks> deviations;
    std::ranges::transform(middles, deviations.begin(), [&](float middle) { return std::abs(middle - center); });
    // The width covers the spread within blocks and between them. On a ramp, the second is twice the centre's lag.
    const float within = 2 * cautious_median(half_ranges, count) - usual_range;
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
  float next_score(int64_t step, float found, float closing_share) {
    evidence.put(step, found);
    return score = std::max(found, std::min(score, evidence.most() / closing_share));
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

  Channel(std::vector<Part> parts, ChannelState& state, bool is_new_machine, float threshold, Rules rules)
      : parts_(std::move(parts)),
        state_(state),
        is_new_machine_(is_new_machine),
        threshold_(threshold),
        rules_(rules) {}

  float absorbed() const {
    float most = 0;
    for (const Part& part : parts_) {
      if (part.scale->reach >= rules_.block_steps) break;  // It can move its baseline after a fault has gone.
      most = std::max(most, part.state->baseline.absorbed(is_new_machine_));
    }
    return most;
  }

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
      if (reach >= rules_.short_reach) {
        if ((count & (reach - 1)) == 0) state.older_peak = std::exchange(state.shorter_peak, 0);
        state.shorter_peak = std::max(state.shorter_peak, shorter);
        const float peak = std::max({state.shorter_peak, state.older_peak, rules_.clear_ratio});
        unexplained -= rules_.explained * (peak - rules_.clear_ratio);
      }
      evidence = std::max(evidence, unexplained);
      own = std::max(own, scale.is_shared ? 0 : unexplained);
    }
    state_.alarmed_steps += evidence > rules_.closing_share * threshold_;
    if (count % static_cast<int>(rules_.block_steps) == 0) end_block();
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
    if (!is_new_machine_ || baseline.blocks >= rules_.warm_up_blocks) {
      // The fewer blocks a new machine has shown, the less its baseline is trusted.
      const float uncertainty = is_new_machine_ ? 1 + rules_.warm_up_uncertainty / baseline.blocks : 1;
      part.state->ratio = baseline.departure(ratio, *part.scale) / uncertainty;
    }
    baseline.add(ratio);
  }

  // A baseline can follow a slow drift unnoticed. So a steady channel's level is evidence for one block, when its
  // baseline first passes the threshold without having raised an incident, and again only after it has been back.
  void end_block() {
    float moved = 0;
    for (Part& part : parts_) {
      part.state->baseline.end_block(is_new_machine_, rules_.usual_range);
      if (part.scale->is_steady) moved = std::max(moved, std::abs(part.state->baseline.center));
    }
    const bool is_unreported = !state_.has_drifted && state_.alarmed_steps < rules_.alarmed_steps && !is_new_machine_;
    state_.drift = moved > threshold_ && is_unreported ? moved : 0;
    state_.alarmed_steps *= rules_.fading;
    if (moved > threshold_) state_.has_drifted = 1;
    if (moved < threshold_ / 4) state_.has_drifted = 0;
  }

  std::vector<Part> parts_;
  ChannelState& state_;
  bool is_new_machine_;
  float threshold_;
  Rules rules_;
};

}  // namespace

Alarms::Alarms(std::vector<ViewScale> scales, int64_t channels, float lasting_gain, Rules rules)
    : scales_(std::move(scales)), views_of_(channels), lasting_gain_(lasting_gain), rules_(rules) {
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
  std::fill_n(outputs.absorbed, steps.count, 0.f);
  for (int64_t at = 0; at < channels(); ++at) {
    std::vector<Channel::Part> parts;
    for (const int64_t own : views_of_[at]) parts.push_back({&scales_[own], view_states + own, starts[own]});
    Channel channel(std::move(parts), channel_states[at], is_new_machine, threshold, rules_);
    for (int64_t step = 0; step < steps.count; ++step) {
      const auto [evidence, blame] = channel.step(steps.before + step + 1);
      const float unusual = std::max(0.f, evidence - rules_.usual_ratio);
      squares[step] += unusual * unusual;
      outputs.blame[at][step] = blame;
      outputs.absorbed[step] = std::max(outputs.absorbed[step], channel.absorbed());
    }
  }

  for (int64_t step = 0; step < steps.count; ++step) {
    const float joined = rules_.usual_ratio + std::sqrt(squares[step]);
    series->joined.put(steps.before + step, joined);
    const float lasting = series->joined.least();
    outputs.scores[step] =
        series->next_score(steps.before + step, std::max(joined, lasting * lasting_gain_), rules_.closing_share);
  }
}

}  // namespace fastsvdd::series
