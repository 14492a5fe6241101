#include "core/smo.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>

namespace fastsvdd {
namespace {

using Indices = std::vector<int64_t>;
using Doubles = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kCoarsening = 8;
constexpr int64_t kFewestToCoarsen = 256;
constexpr int64_t kFewestNewcomers = 64;
constexpr double kFineShare = 1e-3;  // The tolerance for a sample of crowded rows, as a share of its mean weight.

Selection all_of(const Indices& rows) { return {rows.data(), std::ssize(rows)}; }

Doubles gather(const double* values, const Indices& rows) {
  Doubles result(rows.size());
  std::ranges::transform(rows, result.begin(), [&](int64_t row) { return values[row]; });
  return result;
}

// Keeps `count` rows: the `worst` with the lowest keys, and an even spread of the others.
void thin_out(Indices& rows, int64_t count, int64_t worst, auto key) {
  if (count >= std::ssize(rows)) return;
  const int64_t others = std::ssize(rows) - worst;
  std::ranges::nth_element(rows, rows.begin() + worst, {}, key);
  for (int64_t at = 0; worst + at < count; ++at) rows[worst + at] = rows[worst + at * others / (count - worst)];
  rows.resize(count);
}

// The gradients that decide optimality.
struct Extremes {
  double rising = kInfinity;    // The lowest of a row that can rise.
  double falling = -kInfinity;  // The highest of a row that can fall.

  double violation() const { return falling - rising; }
};

class Solver {
 public:
  Solver(Gram& gram, DualProblem problem, const SolverSettings& settings)
      : gram_(gram),
        problem_(problem),
        settings_(settings),
        quick_(settings.float32_error > 0 ? Precision::float32 : Precision::float64),
        capacity_(std::accumulate(problem.upper, problem.upper + problem.size, 0.0)),
        alpha_(problem.size),
        gradient_(problem.size),
        upper_(problem.size) {}

  DualSolution solve() {
    Indices rows(problem_.size);
    std::iota(rows.begin(), rows.end(), 0);
    if (problem_.first_alpha) {
      alpha_ = gather(problem_.first_alpha, rows), gradient_ = gather(problem_.first_gradient, rows);
      upper_ = gather(problem_.upper, rows);
    } else {
      const Indices order = gram_.order_if_crowded();
      crowded_ = !order.empty();
      start(crowded_ ? order : rows);
    }
    if (quick_ == Precision::float32) {
      optimise(rows, std::max(0.75 * settings_.tolerance, float32_noise(rows)), quick_);
      if (float32_noise(rows) > settings_.tolerance / 8) {
        polish(rows);
      } else {
        optimise(rows, 0.75 * settings_.tolerance, quick_);
      }
    } else {
      optimise(rows, settings_.tolerance, quick_);
    }
    const double violation = std::max(0.0, extremes(rows).violation());
    return {std::move(alpha_), std::move(gradient_), violation, steps_};
  }

 private:
  // Sets a feasible α on these rows, and its gradient, from a solution on an eighth of them. Few weights are then left
  // to move. Usually a rough solution ranks all rows, and the lowest go to their upper bounds. But among crowded rows
  // the gradient is nearly level, and ranks nothing. Those come with neighbours together, and share their sampled row's
  // weight.
  void start(const Indices& rows) {
    Indices sample;
    Doubles sampled_weights;
    if (std::ssize(rows) >= kFewestToCoarsen) {
      for (int64_t at = 0; at + kCoarsening <= std::ssize(rows); at += kCoarsening) {
        sample.push_back(rows[at + random_() % kCoarsening]);
      }
      start(sample);
      const double goal = crowded_ ? kFineShare * problem_.total / sample.size() : extremes(sample).violation() / 30;
      optimise(sample, std::max(settings_.tolerance, goal), quick_);
      steps_ = 0;
      if (crowded_) sampled_weights = gather(alpha_.data(), sample);
    }
    set_gradient(rows, sample, quick_);
    // Each sampled row stands for eight, of which only one is itself.
    for (int64_t row : sample) gradient_[row] -= alpha_[row] * problem_.diagonal[row] * (kCoarsening - 1) / kCoarsening;
    empty(rows);
    fill_lowest(rows, share_out(rows, sampled_weights));
    set_gradient(rows, rows, quick_);
  }

  // Takes all weight from these rows, and widens their bounds until they can hold as much as all rows.
  void empty(const Indices& rows) {
    double capacity = 0;
    for (int64_t row : rows) capacity += problem_.upper[row];
    const double widening = std::ssize(rows) == problem_.size ? 1 : capacity_ / capacity;
    for (int64_t row : rows) alpha_[row] = 0, upper_[row] = problem_.upper[row] * widening;
  }

  // Gives each weight to its eight rows, and to the next ones if those are full. Returns what is left of the total.
  long double share_out(const Indices& rows, const Doubles& weights) {
    long double left = problem_.total, owed = 0;
    for (size_t at = 0; at < weights.size() * kCoarsening; ++at) {
      if (at % kCoarsening == 0) owed += weights[at / kCoarsening];
      const double share = fill(rows[at], owed);
      owed -= share, left -= share;
    }
    return left;
  }

  // Adds up to `offered` to a row's weight, and returns how much. Rounding never leaves a weight just off a bound.
  double fill(int64_t row, long double offered) {
    const double before = alpha_[row];
    if (offered <= dust()) return 0;
    alpha_[row] = before + offered + dust() >= upper_[row] ? upper_[row] : static_cast<double>(before + offered);
    return alpha_[row] - before;
  }

  double dust() const { return 1e-12 * problem_.total; }

  void fill_lowest(Indices rows, long double left) {
    const auto lower = [&](int64_t a, int64_t b) { return std::pair(gradient_[a], a) < std::pair(gradient_[b], b); };
    const int64_t batch = 16 + static_cast<int64_t>(problem_.total / capacity_ * rows.size());
    for (auto next = rows.begin(), sorted = next; next != rows.end() && left > dust(); ++next) {
      if (next == sorted) {  // Only the rows that are needed get sorted.
        sorted += std::min<int64_t>(rows.end() - next, std::max<int64_t>(batch, next - rows.begin()));
        std::nth_element(next, sorted, rows.end(), lower);
        std::sort(next, sorted, lower);
      }
      left -= fill(*next, left);
    }
  }

  // Optimises the weights of these rows, and keeps their gradients up to date.
  void optimise(const Indices& rows, double tolerance, Precision precision) {
    const int64_t most_newcomers = crowded_ ? 4096 : 1024;  // A round costs less where the rows are crowded.
    int64_t newcomers = 0, freed = kFewestNewcomers / 2;
    double last_violation = kInfinity;
    for (Extremes ends; (ends = extremes(rows)).violation() > tolerance && steps_ < settings_.most_steps;) {
      // Where float64 cannot resolve the gradient, more rounds only go in circles.
      if (++rounds_ > 2000 + problem_.size) return;
      // When progress is slow, the worst violators are near copies of each other, and one is as good as all. More
      // newcomers are then taken, from all over.
      const bool slow = ends.violation() > last_violation / 2;
      newcomers = std::max({kFewestNewcomers, 4 * freed, slow ? std::min(2 * newcomers, most_newcomers) : 0});
      last_violation = ends.violation();
      const Indices chosen = choose(rows, ends, newcomers, slow);
      const Doubles before = gather(alpha_.data(), chosen), upper = gather(upper_.data(), chosen);
      Doubles alpha = before, gradient = gather(gradient_.data(), chosen);
      for (double& value : gradient) value -= ends.rising / 2 + ends.falling / 2;
      const int64_t size = std::ssize(chosen), most = std::min(settings_.most_steps - steps_, 100 * size + 2000);
      // On a small working set, more steps cost less than another round.
      const double goal = std::max(0.5 * tolerance, ends.violation() / (size <= 256 ? 3000 : 300));
      const int64_t steps = std::min(most, (int64_t{1} << 28) / size);
      const WorkingSet set{size, alpha.data(), upper.data(), gradient.data(), goal, settings_.least_curvature, steps};
      steps_ += gram_.optimise(all_of(chosen), set, precision);
      freed = 0;
      for (int64_t at = 0; at < size; ++at) {
        freed += !is_free(chosen[at]) && alpha[at] != before[at];
        alpha_[chosen[at]] = alpha[at];
      }
      if (alpha == before) return;
      add_change(rows, chosen, before, precision);
    }
  }

  // Every free row, since they all move when one does, and the rows at a bound that most want to leave it. If the free
  // rows are too many, they compete with the others.
  Indices choose(const Indices& rows, Extremes ends, int64_t newcomers, bool spread) const {
    Indices chosen, rising, falling;
    std::ranges::copy_if(rows, std::back_inserter(chosen), [&](int64_t row) { return is_free(row); });
    const bool compete = std::ssize(chosen) > settings_.largest_working_set * 7 / 8;
    if (compete) chosen.clear();
    for (int64_t row : rows) {
      if (!compete && is_free(row)) continue;
      if (alpha_[row] < upper_[row] && gradient_[row] < ends.falling) rising.push_back(row);
      if (alpha_[row] > 0 && gradient_[row] > ends.rising) falling.push_back(row);
    }
    const int64_t room = settings_.largest_working_set - std::ssize(chosen);
    const int64_t each = std::max<int64_t>(1, (compete ? room : std::min(room, newcomers)) / 2);
    const int64_t worst = spread && !compete ? divide_up(each, 4) : each;
    thin_out(rising, each, worst, [&](int64_t row) { return gradient_[row]; });
    thin_out(falling, each, worst, [&](int64_t row) { return -gradient_[row]; });
    chosen.insert(chosen.end(), rising.begin(), rising.end());
    chosen.insert(chosen.end(), falling.begin(), falling.end());
    std::ranges::sort(chosen);
    chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
    return chosen;
  }

  // Float32 sums cannot show that a large problem meets the tolerance. The rows whose side of the boundary is in doubt
  // get float64 gradients and are optimised again, until no other row is in doubt.
  void polish(const Indices& rows) {
    Indices exact, rough = rows;
    while (true) {
      const Extremes ends = extremes(rows);
      const double noise = 2 * float32_noise(rows);
      const auto doubtful = std::ranges::stable_partition(rough, [&](int64_t row) {
        return (alpha_[row] == upper_[row] || gradient_[row] > ends.falling + noise) &&
               (alpha_[row] == 0 || gradient_[row] < ends.rising - noise);
      });
      if (doubtful.empty()) return;
      const Indices added(doubtful.begin(), doubtful.end());
      rough.resize(rough.size() - added.size());
      set_gradient(added, rows, Precision::float64);
      exact.insert(exact.end(), added.begin(), added.end());
      const Doubles before = gather(alpha_.data(), exact);
      optimise(exact, settings_.tolerance, Precision::float64);
      add_change(rough, exact, before, Precision::float32);
    }
  }

  double float32_noise(const Indices& rows) const { return settings_.float32_error * std::abs(extremes(rows).falling); }

  bool is_free(int64_t row) const { return 0 < alpha_[row] && alpha_[row] < upper_[row]; }

  Extremes extremes(const Indices& rows) const {
    Extremes ends;
    for (int64_t row : rows) {
      ends.rising = std::min(ends.rising, alpha_[row] < upper_[row] ? gradient_[row] : kInfinity);
      ends.falling = std::max(ends.falling, alpha_[row] > 0 ? gradient_[row] : -kInfinity);
    }
    return ends;
  }

  void set_gradient(const Indices& rows, const Indices& weighted, Precision precision) {
    for (int64_t row : rows) gradient_[row] = problem_.linear[row];
    add_change(rows, weighted, Doubles(weighted.size()), precision);
  }

  // Adds to the gradients of `rows` what the weights of `moved` have changed by since they were `before`.
  void add_change(const Indices& rows, const Indices& moved, const Doubles& before, Precision precision) {
    Indices columns;
    Doubles changes;
    for (size_t at = 0; at < moved.size(); ++at) {
      if (alpha_[moved[at]] == before[at]) continue;
      columns.push_back(moved[at]);
      changes.push_back(alpha_[moved[at]] - before[at]);
    }
    if (columns.empty()) return;
    const int64_t chunk = 192 + gram_.entries_between_polls() / std::ssize(columns);
    Doubles sums(std::min<int64_t>(chunk, rows.size()));
    for (int64_t first = 0; first < std::ssize(rows); first += chunk) {
      const Selection part{rows.data() + first, std::min<int64_t>(chunk, std::ssize(rows) - first)};
      gram_.multiply(part, all_of(columns), changes.data(), precision, sums.data());
      for (int64_t at = 0; at < part.count; ++at) {
        if (!std::isfinite(gradient_[part[at]] += sums[at])) {
          throw std::domain_error("The kernel's values overflow. Scale X down, or lower gamma or degree.");
        }
      }
      settings_.poll();
    }
  }

  Gram& gram_;
  DualProblem problem_;
  const SolverSettings& settings_;
  Precision quick_;
  bool crowded_ = false;
  double capacity_;  // The sum of the upper bounds.
  Doubles alpha_, gradient_, upper_;
  int64_t steps_ = 0, rounds_ = 0;
  std::minstd_rand random_;
};

}  // namespace

DualSolution solve_dual(Gram& gram, DualProblem problem, const SolverSettings& settings) {
  return Solver(gram, problem, settings).solve();
}

}  // namespace fastsvdd
