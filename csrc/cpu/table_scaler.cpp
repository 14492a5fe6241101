#include "cpu/table_scaler.h"

#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu {
namespace {

using Floats = Vector<float>;
constexpr int64_t kValuesPerThread = 1 << 15;

template <typename V>
FASTSVDD_INLINE V clamp(V value, V least, V most) {
  value = value < least ? least : value;
  return value > most ? most : value;
}

class PackedScaler final : public TableScaler {
 public:
  explicit PackedScaler(const TableScaling& given)
      : columns_(given.vectors.columns),
        segments_((given.curves.rows - TableScaling::kTerms) / 2),
        order_(given.order),
        vectors_(given.vectors.rows, columns_),
        ranked_(given.ranked),
        curves_(given.curves.rows, given.curves.columns) {
    copy_rows(given.vectors, vectors_.view());
    copy_rows(given.curves, curves_.view());
  }

  int64_t columns() const override { return columns_; }
  int64_t width() const override { return columns_ + std::ssize(ranked_); }

  void scale(Matrix<const float> rows, bool clipped, Matrix<float> scaled, double* out_of_range,
             Context context) const override {
    clipped ? run<true>(rows, scaled, out_of_range, context) : run<false>(rows, scaled, out_of_range, context);
  }

  void scale(Matrix<const double> rows, bool clipped, Matrix<float> scaled, double* out_of_range,
             Context context) const override {
    clipped ? run<true>(rows, scaled, out_of_range, context) : run<false>(rows, scaled, out_of_range, context);
  }

 private:
  template <bool clipped, typename T>
  void run(Matrix<const T> rows, Matrix<float> scaled, double* out_of_range, Context context) const {
    const int threads = threads_for(rows.rows * width(), kValuesPerThread, context);
    parallel_for(rows.rows, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        out_of_range[row] = standardise<clipped>(rows[row], scaled[row]);
        for (int64_t first = 0; first < std::ssize(ranked_); first += kLanes<float>) add_copies(scaled[row], first);
      }
    });
  }

  template <bool clipped, typename T>
  double standardise(const T* __restrict row, float* __restrict scaled) const {
    const double *mean = vectors_[TableScaling::kMean], *inverse_scale = vectors_[TableScaling::kInverseScale];
    const double *low = vectors_[TableScaling::kLow], *high = vectors_[TableScaling::kHigh];
    const double *clip_low = vectors_[TableScaling::kClipLow], *clip_high = vectors_[TableScaling::kClipHigh];
    const double* inverse_unit = vectors_[TableScaling::kInverseUnit];
    const int64_t* order = order_.data();
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t column = 0; column < columns_; ++column) {
      const double given = row[order[column]];
      const double value = clipped ? clamp(given, clip_low[column], clip_high[column]) : given;
      // Halves, because the difference of two finite values can overflow, and infinity × 0 is NaN.
      const double standard = (value / 2 - mean[column] / 2) * inverse_scale[column] * 2;
      scaled[column] = static_cast<float>(clamp(standard, -kLargestScaled, kLargestScaled));
      const double outside = larger(low[column] - value, value - high[column]);
      const double beyond = clamp(outside * inverse_unit[column], 0.0, kLargestOutOfRange);
      squares += beyond * beyond;
    }
    return squares == 0 ? 0 : std::log(1 + std::sqrt(squares));
  }

  // Writes one vector of a scaled row's copies, from the copy `first` on.
  void add_copies(float* scaled, int64_t first) const {
    const auto term = [&](int64_t row) { return load(curves_[row] + first); };
    const int64_t count = std::min<int64_t>(kLanes<float>, std::ssize(ranked_) - first);
    const int64_t knots = TableScaling::kTerms, slopes = knots + segments_ + 1;
    Floats values{}, copies = term(TableScaling::kBase);
    for (int64_t lane = 0; lane < count; ++lane) values[lane] = scaled[ranked_[first + lane]];
    for (int64_t at = 0; at < segments_; ++at) {
      const Floats knot = term(knots + at);
      copies += term(slopes + at) * (clamp(values, knot, term(knots + at + 1)) - knot);
    }
    const Floats below = (term(knots) - values) * term(TableScaling::kLowRate);
    const Floats above = (values - term(knots + segments_)) * term(TableScaling::kHighRate);
    const Floats gain = term(TableScaling::kTailGain);
    for (int64_t lane = 0; lane < count; ++lane) {
      const float tail = below[lane] > 0 ? -std::log(1 + below[lane]) : above[lane] > 0 ? std::log(1 + above[lane]) : 0;
      scaled[columns_ + first + lane] = copies[lane] + gain[lane] * tail;
    }
  }

  int64_t columns_, segments_;
  std::vector<int64_t> order_;
  PaddedMatrix<double> vectors_;
  std::vector<int64_t> ranked_;
  PaddedMatrix<float> curves_;
};

}  // namespace

template <>
std::unique_ptr<TableScaler> make_table_scaler<kIsa>(const TableScaling& scaling) {
  return std::make_unique<PackedScaler>(scaling);
}

}  // namespace fastsvdd::cpu
