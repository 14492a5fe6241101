// The native form of fastsvdd.data.scaling.TableScaling, which explains the vectors and the curves.
#pragma once

#include <memory>
#include <vector>

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

constexpr double kLargestScaled = 1e12;      // Scaled values stop here, so that a float32 network cannot overflow.
constexpr double kLargestOutOfRange = 1e38;  // ONNX export needs a bound that float32 holds.

struct TableScaling {
  enum Vector { kMean, kInverseScale, kLow, kHigh, kInverseUnit, kClipLow, kClipHigh, kVectors };
  // The first rows of `curves`. They are followed by each curve's knots, and then by its slopes between them.
  enum Term { kBase, kTailGain, kLowRate, kHighRate, kTerms };

  std::vector<int64_t> order;    // The table's column behind each scaled one.
  Matrix<const double> vectors;  // With a column for each scaled one.
  std::vector<int64_t> ranked;   // The scaled columns that get a second copy, through a curve.
  Matrix<const float> curves;    // With a column for each of those.
};

// Holds a packed copy of a scaling. Any number of threads may use it at once.
class TableScaler {
 public:
  virtual ~TableScaler() = default;
  virtual int64_t columns() const = 0;
  virtual int64_t width() const = 0;  // Of a scaled row: the columns, and then the copies.

  // Writes finite rows in scaled form, and for each log(1 + its distance outside the widened training range).
  // With `clipped`, values are first cut off as for training.
  virtual void scale(Matrix<const float> rows, bool clipped, Matrix<float> scaled, double* out_of_range,
                     Context context) const = 0;
  virtual void scale(Matrix<const double> rows, bool clipped, Matrix<float> scaled, double* out_of_range,
                     Context context) const = 0;
};

template <Isa isa>
std::unique_ptr<TableScaler> make_table_scaler(const TableScaling& scaling);

}  // namespace fastsvdd::cpu
