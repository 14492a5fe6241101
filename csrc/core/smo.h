// The kernel solver's outer loop, which knows no device. core/smo_step.h states the problem.
#pragma once

#include <functional>
#include <vector>

#include "core/kernel.h"
#include "core/smo_step.h"

namespace fastsvdd {

// The kernel matrix of the training rows. It is never stored. All pointers are to the host's memory.
class Gram {
 public:
  virtual ~Gram() = default;

  // sums[i] = Σⱼ weights[j] K(rows[i], columns[j]).
  virtual void multiply(Selection rows, Selection columns, const double* weights, Precision precision,
                        double* sums) = 0;

  // Optimises these rows' weights, and returns the number of steps.
  virtual int64_t optimise(Selection rows, WorkingSet set, Precision precision) = 0;

  // All rows with neighbours together, if most have many near copies. Otherwise nothing.
  virtual std::vector<int64_t> order_if_crowded() { return {}; }

  // How many entries take about a tenth of a second.
  virtual int64_t entries_between_polls() const = 0;
};

struct DualProblem {
  int64_t size;
  const double* linear;
  const double* upper;
  const double* diagonal;
  double total;                         // Σα.
  const double* first_alpha = nullptr;  // Optionally a feasible α to start from, and its gradient.
  const double* first_gradient = nullptr;
};

struct SolverSettings {
  double tolerance;
  double least_curvature;  // Of a step. It is above 0, and far below the kernel's usual values.
  double float32_error;    // Relative, of a sum of float32 kernel values. 0 asks for float64 throughout.
  int64_t largest_working_set;
  int64_t most_steps;
  std::function<void()> poll;  // Is called often, and may throw.
};

struct DualSolution {
  std::vector<double> alpha, gradient;
  double violation;  // Above the tolerance only if the steps ran out or rounding stopped all progress.
  int64_t steps;
};

DualSolution solve_dual(Gram& gram, DualProblem problem, const SolverSettings& settings);

}  // namespace fastsvdd
