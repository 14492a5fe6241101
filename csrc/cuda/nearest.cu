// The nearest centre. Tiles choose it in the rows' own precision, and its distance is then measured in float64.
#include "cuda/nearest.h"
#include "cuda/tiles.cuh"

namespace fastsvdd::cuda {
namespace {

template <typename T>
struct Closest {
  // The two largest arguments, which are minus the squared distances, and the centre that has the first.
  struct Part {
    T best, second;
    int center;
  };
  using Running = Part;

  int64_t count;
  Exclusions excluded;
  int64_t* indices;
  T* leads;

  __device__ Part start() const { return {T(-INFINITY), T(-INFINITY), -1}; }

  __device__ void take(Part& found, int64_t query, int64_t first, T (&arguments)[kOwnSupport]) const {
    leave_out(excluded, count, query, first, arguments);
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) {
      const T argument = arguments[j];
      if (argument > found.best) {
        found = {argument, found.best, static_cast<int>(first) + j};
      } else if (argument > found.second) {
        found.second = argument;
      }
    }
  }

  __device__ Part part(Part found) const { return found; }

  __device__ Part operator()(Part a, Part b) const {
    const bool a_wins = a.best > b.best || (a.best == b.best && a.center < b.center);
    const Part winner = a_wins ? a : b, loser = a_wins ? b : a;
    return {winner.best, winner.second > loser.best ? winner.second : loser.best, winner.center};
  }

  __device__ void finish(int64_t query, Part found) const {
    indices[query] = found.center, leads[query] = found.best - found.second;
  }
};

// A warp for each query.
template <typename T>
__global__ void measure_chosen(Matrix<const T> queries, Matrix<const T> centers, Neighbours results) {
  const int64_t query = thread_in_grid() / kWarp, center = query < queries.rows ? results.indices[query] : -1;
  double total = 0;
  for (int64_t column = threadIdx.x % kWarp; center >= 0 && column < queries.columns; column += kWarp) {
    const double difference = static_cast<double>(queries[query][column]) - centers[center][column];
    total += difference * difference;
  }
  total = reduce_lanes(total, kWarp, Plus{});
  if (query < queries.rows && threadIdx.x % kWarp == 0) results.distances[query] = center < 0 ? INFINITY : total;
}

}  // namespace

template <typename T>
void Nearest<T>::choose(Pairs<T> pairs, Exclusions excluded, int64_t* indices, T* leads, Context context) {
  reduce_distances(pairs, Closest<T>{pairs.support.rows.count, excluded, indices, leads}, context);
}

template <typename T>
void Nearest<T>::measure(Matrix<const T> queries, Matrix<const T> centers, Neighbours results, Context context) {
  launch(measure_chosen<T>, divide_up(queries.rows * kWarp, kThreads), kThreads, context, queries, centers, results);
}

template struct Nearest<float>;
template struct Nearest<double>;

}  // namespace fastsvdd::cuda
