// The nearest centre, exactly. Bounds from a matrix product leave a few candidates for each query, and only those are
// measured, by differences in float64. So a result depends neither on its batch nor on the distance from the origin.
#include "cpu/nearest.h"

#include <bit>
#include <mutex>
#include <optional>

#include "cpu/distance_bounds.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kQueriesAtOnce = 16 * kTileRows;
constexpr int64_t kProductsPerThread = 1 << 22;
constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// The centres as they were given, and the frame in which they are bounded: centred, and scaled to a length of at
// most 1.
template <typename T>
class ExactCenters {
 public:
  explicit ExactCenters(Matrix<const T> rows)
      : count_(rows.rows), values_(rows.data, rows.data + rows.rows * rows.columns), origin_(medians(rows)) {
    std::vector<double> coordinates(columns());
    double longest = 0;
    for (int64_t row = 0; row < count_; ++row) {
      const double square = read(rows[row], coordinates.data());
      if (std::isfinite(square)) longest = std::max(longest, square);
      has_nan_ |= std::isnan(square);
    }
    if (std::isnormal(longest)) scale_ = 1 / std::sqrt(longest);
  }

  int64_t count() const { return count_; }
  int64_t columns() const { return std::ssize(origin_); }
  bool has_nan() const { return has_nan_; }
  const T* operator[](int64_t row) const { return values_.data() + row * columns(); }

  // Writes a row's coordinates in the frame, and returns their sum of squares.
  template <typename From>
  double read(const From* __restrict from, double* __restrict to) const {
    const double *origin = origin_.data(), scale = scale_;
    const int64_t count = columns();
    double square = 0;
#pragma omp simd reduction(+ : square)
    for (int64_t at = 0; at < count; ++at) {
      to[at] = (from[at] - origin[at]) * scale;
      square += to[at] * to[at];
    }
    return square;
  }

 private:
  // Of a sample. A wild row cannot draw a median away from the others.
  static std::vector<double> medians(Matrix<const T> rows) {
    constexpr int64_t kSample = 15;
    std::vector<double> result(rows.columns), sample;
    for (int64_t column = 0; column < rows.columns; ++column, sample.clear()) {
      for (int64_t row = 0; row < rows.rows; row += divide_up(rows.rows, kSample)) {
        if (std::isfinite(rows[row][column])) sample.push_back(rows[row][column]);
      }
      std::ranges::nth_element(sample, sample.begin() + sample.size() / 2);
      if (!sample.empty()) result[column] = sample[sample.size() / 2];
    }
    return result;
  }

  int64_t count_;
  std::vector<T> values_;
  std::vector<double> origin_;
  double scale_ = 1;
  bool has_nan_ = false;
};

// One copy of this code measures every pair, so that equal rows give equal bits.
template <typename From, typename T>
[[gnu::noinline]] double exact_distance(const From* query, const T* center, int64_t columns) {
  double total = 0;
#pragma omp simd reduction(+ : total) simdlen(2 * kLanes<double>)
  for (int64_t at = 0; at < columns; ++at) {
    const double difference = static_cast<double>(query[at]) - center[at];
    total += difference * difference;
  }
  return total;
}

// One thread's workspace, for a tile of queries at a time.
template <typename Directions, typename From, typename T>
class Sweep {
 public:
  using Bounds = DistanceBounds<Directions>;

  struct Job {
    Matrix<const From> queries;
    Exclusions excluded;
    Neighbours results;
  };

  // A query is given up once more than `most_measured` centres have been measured for it.
  Sweep(const ExactCenters<T>& centers, const Bounds& bounds, Job job, int64_t height, int64_t most_measured)
      : centers_(centers),
        bounds_(bounds),
        job_(job),
        most_measured_(most_measured),
        coordinates_(centers.columns()),
        directions_(height, bounds.words()),
        lower_(height, kWidth),
        searches_(height) {}

  // Writes the results of the queries at `rows`, and sets given_up[row] for those that it leaves unfinished.
  void run(Selection rows, Range part, bool* given_up) {
    const int64_t count = part.end - part.begin;
    for (int64_t at = 0; at < count; ++at) start(at, rows[part.begin + at]);
    for (int64_t first = 0; first < centers_.count(); first += kWidth) {
      bounds_.lower(directions_.view().row_range(0, count), lengths_, first, lower_[0]);
      for (int64_t at = 0; at < count; ++at) {
        Search& search = searches_[at];
        Vector<float> lowest = broadcast(INFINITY);
#pragma GCC unroll 16
        for (int column = 0; column < kWidth; column += kLanes<float>) {
          lowest = smaller(lowest, load(lower_[at] + column));
        }
        if (lane_bits<float>(lowest < search.ceiling)) [[unlikely]]
          take_candidates(search, first, lower_[at]);
      }
    }
    for (int64_t at = 0; at < count; ++at) {
      measure_candidates(searches_[at]);
      given_up[searches_[at].row] = searches_[at].measured > most_measured_;
    }
  }

 private:
  using Word = typename Bounds::Word;
  static constexpr int64_t kWidth = Bounds::kWidth;
  static constexpr int kMostWaiting = 24;

  struct Candidate {
    int64_t center;
    float lower;
  };

  // Candidates wait to be measured, because a nearer centre usually turns up and rules them out.
  struct Search {
    float slack;
    float ceiling;  // The lowest upper bound so far. A centre whose lower bound reaches it cannot be the nearest.
    int waiting;
    int64_t row, measured;
    Candidate candidates[kMostWaiting];
  };

  void start(int64_t slot, int64_t row) {
    Search& search = searches_[slot];
    const double square = centers_.read(job_.queries[row], coordinates_.data());
    const bool is_nan = std::isnan(square) || centers_.has_nan();
    const auto [length, slack] = bounds_.write(coordinates_.data(), square, directions_[slot]);
    lengths_[slot] = length, search.slack = slack;
    search.ceiling = is_nan ? -INFINITY : INFINITY;
    search.waiting = 0, search.row = row, search.measured = 0;
    job_.results.distances[row] = is_nan ? NAN : INFINITY;
    job_.results.indices[row] = -1;
  }

  [[gnu::noinline]] void take_candidates(Search& search, int64_t first, float* lower) {
    for (int64_t at = 0; at < job_.excluded.columns; at += 2) {
      const int64_t* range = job_.excluded[search.row] + at;
      const int64_t end = std::min(range[1], first + kWidth);
      for (int64_t center = std::max(range[0], first); center < end; ++center) lower[center - first] = INFINITY;
    }
    Vector<float> upper = broadcast(INFINITY);
    for (int at = 0; at < kWidth; at += kLanes<float>)
      upper = smaller(upper, load(lower + at) + bounds_.slack(first + at));
    search.ceiling = std::min(search.ceiling, search.slack - largest_lane<float>(-upper));

    uint64_t below = 0;
    for (int at = 0; at < kWidth; at += kLanes<float>)
      below |= lane_bits<float>(load(lower + at) < search.ceiling) << at;
    for (; below; below &= below - 1) {
      if (search.waiting == kMostWaiting) make_room(search);
      const int at = std::countr_zero(below);
      search.candidates[search.waiting++] = {first + at, lower[at]};
    }
  }

  void make_room(Search& search) {
    const auto ruled_out = [&](Candidate candidate) { return candidate.lower >= search.ceiling; };
    search.waiting =
        std::remove_if(search.candidates, search.candidates + search.waiting, ruled_out) - search.candidates;
    if (search.waiting > kMostWaiting / 2) measure_candidates(search);
  }

  // Candidates are in the centres' order, so the first of equals wins.
  void measure_candidates(Search& search) {
    double& best = job_.results.distances[search.row];
    for (int at = 0; at < search.waiting; ++at) {
      const auto [center, lower] = search.candidates[at];
      if (lower >= search.ceiling) continue;
      const double distance = exact_distance(job_.queries[search.row], centers_[center], centers_.columns());
      if (distance < best) best = distance, job_.results.indices[search.row] = center;
      if (++search.measured > most_measured_ || best == 0) search.ceiling = -INFINITY;
    }
    search.waiting = 0;
  }

  const ExactCenters<T>& centers_;
  const Bounds& bounds_;
  Job job_;
  int64_t most_measured_;
  std::vector<double> coordinates_;
  PaddedMatrix<Word> directions_;
  PaddedMatrix<float> lower_;
  float lengths_[kQueriesAtOnce] = {};
  std::vector<Search> searches_;
};

template <typename T>
class PackedCenters final : public NearestCenter {
 public:
  explicit PackedCenters(Matrix<const T> rows) : centers_(rows) {}

  void search(const Table& queries, Exclusions excluded, Neighbours results, Context context) const override {
    if (const auto* singles = std::get_if<Matrix<const float>>(&queries)) {
      search_rows(*singles, excluded, results, context);
    } else {
      search_rows(std::get<Matrix<const double>>(queries), excluded, results, context);
    }
  }

 private:
  // Coarse bounds cannot tell apart centres that lie close together and far from the origin. A query among those is
  // searched again with fine bounds, as soon as measuring has cost about half of what that would.
  template <typename From>
  void search_rows(Matrix<const From> queries, Exclusions excluded, Neighbours results, Context context) const {
    const auto given_up = std::make_unique<bool[]>(queries.rows);
    const auto sweep = [&]<typename Directions>(const Lazy<Directions>& lazy, Selection rows, int64_t most_measured) {
      if (rows.count == 0) return;
      const int threads =
          threads_for(rows.count * (centers_.count() + 16) * (queries.columns + 16), kProductsPerThread, context);
      const int64_t height = even_tile(rows.count, kQueriesAtOnce, kTileRows, threads);
      std::vector<Sweep<Directions, From, T>> sweeps;
      for (int thread = 0; thread < threads; ++thread) {
        sweeps.push_back({centers_, lazy.get(centers_), {queries, excluded, results}, height, most_measured});
      }
      parallel_tiles(rows.count, height, threads,
                     [&](Range part, int thread) { sweeps[thread].run(rows, part, given_up.get()); });
    };
#ifdef __x86_64__
    sweep(coarse_, {nullptr, queries.rows}, 32 + centers_.count() / 16);
    std::vector<int64_t> again;
    for (int64_t row = 0; row < queries.rows; ++row) {
      if (given_up[row]) again.push_back(row);
    }
    sweep(fine_, {again.data(), std::ssize(again)}, kNoLimit);
#else
    sweep(fine_, {nullptr, queries.rows}, kNoLimit);
#endif
  }

  // Bounds that are packed when they are first needed.
  template <typename Directions>
  class Lazy {
   public:
    const DistanceBounds<Directions>& get(const ExactCenters<T>& centers) const {
      std::call_once(once_, [&] {
        bounds_.emplace(centers.count(), centers.columns(),
                        [&](int64_t row, double* to) { return centers.read(centers[row], to); });
      });
      return *bounds_;
    }

   private:
    mutable std::once_flag once_;
    mutable std::optional<DistanceBounds<Directions>> bounds_;
  };

  ExactCenters<T> centers_;
  Lazy<FloatDirections> fine_;
#ifdef __x86_64__
  Lazy<ShortDirections> coarse_;
#endif
};

}  // namespace

template <Isa isa>
std::unique_ptr<NearestCenter> Nearest<isa>::pack(const Table& centers) {
  if (const auto* singles = std::get_if<Matrix<const float>>(&centers)) {
    return std::make_unique<PackedCenters<float>>(*singles);
  }
  return std::make_unique<PackedCenters<double>>(std::get<Matrix<const double>>(centers));
}

template struct Nearest<kIsa>;

}  // namespace fastsvdd::cpu
