#pragma once

#include <vector>

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// A bias-free layer and Adam's two moments of it, each outputs × inputs as in torch.
struct TrainedLayer {
  Matrix<float> weights, first_moment, second_moment;
};

// Step s trains on the rows order[starts[s]], …, order[starts[s + 1] − 1].
struct Batches {
  Matrix<const float> rows;
  Matrix<const float> centers;  // For each row, the point that the network should map it to.
  const int64_t* order;
  const int64_t* starts;
  int64_t steps;
};

struct TrainingSettings {
  double nu;    // Of the soft boundary, or 0 for the one-class objective.
  float slope;  // Of the leaky ReLU after every layer but the last.
  double learning_rate;
  double weight_decay;
  int64_t steps_taken;  // By earlier calls.
};

template <Isa isa>
struct DenseTrainer {
  // Takes a step of Adam on each batch and writes its loss. The bits do not depend on the number of threads.
  static void train(const std::vector<TrainedLayer>& layers, Batches batches, TrainingSettings settings, float* losses,
                    Context context);
};

}  // namespace fastsvdd::cpu
