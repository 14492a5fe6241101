// The nearest centre. Tiles choose it in the rows' own precision, and its distance is then measured in float64.
#include "cuda/nearest.h"
#include "cuda/tiles.cuh"

namespace fastsvdd::cuda {
namespace {

template <typename T>
struct Closest {
  // The largest argument, which is minus the squared distance, and the centre that has it.
  struct Part {
    T best;
    int center;
  };
  using Running = Part;

  int64_t count;
  int64_t* indices;

  __device__ Part start() const { return {T(-INFINITY), -1}; }

  __device__ void take(Part& found, int64_t, int64_t first, T (&arguments)[kOwnSupport]) const {
    FASTSVDD_UNROLL
    for (int j = 0; j < kOwnSupport; ++j) {
      if (first + j < count && arguments[j] > found.best) found = {arguments[j], static_cast<int>(first) + j};
    }
  }

  __device__ Part part(Part found) const { return found; }

  __device__ Part operator()(Part a, Part b) const {
    return a.best > b.best || (a.best == b.best && a.center < b.center) ? a : b;
  }

  __device__ void finish(int64_t query, Part found) const { indices[query] = found.center; }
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
void find_nearest(Pairs<T> pairs, Neighbours results, Context context) {
  const Matrix<const T> queries = pairs.queries.coordinates, centers = pairs.support.coordinates;
  reduce_pairs<Argument::distance>(pairs, Closest<T>{centers.rows, results.indices}, context);
  launch(measure_chosen<T>, divide_up(queries.rows * kWarp, kThreads), kThreads, context, queries, centers, results);
}

template void find_nearest(Pairs<float>, Neighbours, Context);
template void find_nearest(Pairs<double>, Neighbours, Context);

}  // namespace fastsvdd::cuda
