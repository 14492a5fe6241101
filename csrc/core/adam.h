// Adam as torch.optim.Adam has it: the weight decay is an L2 term of the objective, and is not decoupled.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace fastsvdd {

class AdamStep {
 public:
  // Steps count from 1.
  AdamStep(int64_t step, double learning_rate, double weight_decay)
      : weight_decay_(static_cast<float>(weight_decay)),
        step_size_(static_cast<float>(learning_rate / (1 - std::pow(kBeta1, step)))),
        second_correction_(static_cast<float>(1 / std::sqrt(1 - std::pow(kBeta2, step)))) {}

  // V is float or a vector of floats.
  template <typename V, typename SquareRoot>
  FASTSVDD_INLINE void update(V gradient, V& weight, V& first, V& second, SquareRoot square_root) const {
    gradient += weight_decay_ * weight;
    first += static_cast<float>(1 - kBeta1) * (gradient - first);
    second = static_cast<float>(kBeta2) * second + static_cast<float>(1 - kBeta2) * gradient * gradient;
    weight -= step_size_ * first / (square_root(second) * second_correction_ + kEpsilon);
  }

 private:
  static constexpr double kBeta1 = 0.9, kBeta2 = 0.999;
  static constexpr float kEpsilon = 1e-8f;
  float weight_decay_, step_size_, second_correction_;
};

}  // namespace fastsvdd
