#include "cpu/table_scaler.h"

#include <bit>

#include "cpu/padded_matrix.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu {
namespace {

using Floats = Vector<float>;
using Doubles = Vector<double>;
constexpr int64_t kValuesPerThread = 1 << 15;
constexpr int64_t kValuesAtOnce = 1 << 9;

template <typename V>
FASTSVDD_INLINE V clamp(V value, V least, V most) {
  return smaller(most, larger(least, value));
}

template <typename T>
void gather(Matrix<const T> from, const std::vector<int64_t>& columns, Matrix<T> to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    const T* values = from[row];
    T* next = to[row];
#pragma GCC unroll 8
    for (const int64_t column : columns) *next++ = values[column];
  }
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
  // A few rows go through each step together. A vector that is loaded just after its lanes were stored one by one would
  // wait for them.
  template <bool clipped, typename T>
  void run(Matrix<const T> rows, Matrix<float> scaled, double* out_of_range, Context context) const {
    const int threads = threads_for(rows.rows * width(), kValuesPerThread, context);
    const int64_t tile = std::min(rows.rows, divide_up(kValuesAtOnce, columns_)), count = std::ssize(ranked_);
    // The threads' buffers lie a page apart, or each core would prefetch the other's.
    const int64_t apart = 3 * tile, buffered = apart * (threads - 1) + tile;
    PaddedMatrix<T> all_given(buffered, columns_);
    PaddedMatrix<float> all_standard(buffered, columns_), all_copies(buffered, count);
    parallel(threads, [&](Worker worker) {
      const auto [begin, end] = worker.share(rows.rows);
      for (int64_t top = begin; top < end; top += tile) {
        const int64_t height = std::min(tile, end - top);
        const auto own = [&](auto& all) {
          return all.view().row_range(worker.index * apart, worker.index * apart + height);
        };
        const Matrix<T> given = own(all_given);
        const Matrix<float> standard = own(all_standard), copies = own(all_copies);
        // The processor cannot foresee loads that follow `order`.
        for (int64_t row = top + tile; row < std::min(top + 2 * tile, end); ++row) {
          for (int64_t at = 0; at < columns_; at += PaddedMatrix<T>::kLine) __builtin_prefetch(rows[row] + at);
        }
        gather<T>(rows.row_range(top, top + height), order_, given);
        for (int64_t row = 0; row < height; ++row)
          out_of_range[top + row] = standardise<clipped>(given[row], standard[row]);
        gather<float>(standard, ranked_, copies);
        for (int64_t first = 0; first < count; first += kLanes<float>) follow_curves(copies, first);
        for (int64_t row = 0; row < height; ++row) {
          std::copy_n(copies[row], count, std::copy_n(standard[row], columns_, scaled[top + row]));
        }
      }
    });
  }

  // Both rows are padded, and so are the vectors, with zeros.
  template <bool clipped, typename T>
  double standardise(const T* row, float* scaled) const {
    constexpr int lanes = kLanes<double>;
    const Matrix<const double> vectors = vectors_.view();
    Doubles squares{};
    for (int64_t first = 0, end = columns_; first < end; first += lanes) {
      const auto term = [&](TableScaling::Vector which) { return load(vectors[which] + first); };
      Vector<T, lanes> given;
      std::memcpy(&given, row + first, sizeof given);
      Doubles value = __builtin_convertvector(given, Doubles);
      if (clipped) value = clamp(value, term(TableScaling::kClipLow), term(TableScaling::kClipHigh));
      // Halves, because the difference of two finite values can overflow, and infinity × 0 is NaN.
      const Doubles standard = (value / 2 - term(TableScaling::kMean) / 2) * term(TableScaling::kInverseScale) * 2;
      const Doubles bounded = clamp(standard, broadcast(-kLargestScaled), broadcast(kLargestScaled));
      const auto single = __builtin_convertvector(bounded, Vector<float, lanes>);
      std::memcpy(scaled + first, &single, sizeof single);
      const Doubles outside = larger(term(TableScaling::kLow) - value, value - term(TableScaling::kHigh));
      const Doubles beyond =
          clamp(outside * term(TableScaling::kInverseUnit), Doubles{}, broadcast(kLargestOutOfRange));
      squares += beyond * beyond;
    }
    return lane_bits<double>(squares != 0) ? std::log(1 + std::sqrt(sum<double>(squares))) : 0;
  }

  // Takes one vector of each row through its curves, from the curve `first` on.
  void follow_curves(Matrix<float> copies, int64_t first) const {
    const auto term = [&](int64_t row) { return load(curves_[row] + first); };
    const int64_t knots = TableScaling::kTerms, slopes = knots + segments_ + 1;
    for (int64_t row = 0; row < copies.rows; ++row) {
      float* copy = copies[row] + first;
      const Floats values = load(copy);
      Floats heights = term(TableScaling::kBase);
      for (int64_t at = 0; at < segments_; ++at) {
        const Floats knot = term(knots + at);
        heights += term(slopes + at) * (clamp(values, knot, term(knots + at + 1)) - knot);
      }
      store(copy, heights);
      const Floats below = (term(knots) - values) * term(TableScaling::kLowRate);
      const Floats above = (values - term(knots + segments_)) * term(TableScaling::kHighRate);
      for (uint64_t tails = lane_bits<float>(larger(below, above) > 0); tails; tails &= tails - 1) {
        const int lane = std::countr_zero(tails);
        const float tail = below[lane] > 0 ? -std::log(1 + below[lane]) : std::log(1 + above[lane]);
        copy[lane] += curves_[TableScaling::kTailGain][first + lane] * tail;
      }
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
