#pragma once

#include <memory>
#include <vector>

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// The score of a scaled row: ‖layers(row, constant) − frozen(row, constant) − c‖² + (gain × excess)², for the nearest
// centre c. With a direction, the first term is multiplied by exp(max(0, ⟨direction, v⟩ / ‖v‖ − start)), where v is the
// last layer's shifted input, or without a shift the row itself.
struct DenseModel {
  float constant;                           // The network's last input.
  std::vector<Matrix<const float>> layers;  // Each outputs × inputs. Zeros outside a band cost nothing.
  std::vector<Matrix<const float>> frozen;  // A second network with the same inputs and outputs. May be empty.
  float slope;                              // Of the leaky ReLU after every layer but the last.
  const float* shift;      // Subtracted from the last layer's input, whose zeros are skipped. May be null.
  const float* direction;  // May be null.
  Matrix<const float> centers;
  double gain, start;
};

// Holds a packed copy of a model. Any number of threads may score at once, and a row's bits never depend on its batch.
class DenseScorer {
 public:
  virtual ~DenseScorer() = default;
  virtual int64_t columns() const = 0;
  virtual int64_t coordinates() const = 0;  // Of a point: the network's outputs less their centre, and gain × excess.

  // `points` may be null. Each is stretched so that its squared length is its score.
  virtual void score(Matrix<const float> rows, const double* excess, double* scores, double* points,
                     Context context) const = 0;

  // Writes what is compared with the centre.
  virtual void map(Matrix<const float> rows, Matrix<float> outputs, Context context) const = 0;
};

template <Isa isa>
std::unique_ptr<DenseScorer> make_dense_scorer(const DenseModel& model);

}  // namespace fastsvdd::cpu
