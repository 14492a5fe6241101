// A small batch takes one launch of one block. A large one takes distances, selection, partial sums and weights in
// turn.
#include "cuda/loss.h"
#include "cuda/row_packs.cuh"
#include "cuda/select.cuh"

namespace fastsvdd::cuda {
namespace {

constexpr int kThreads = 256, kMostParts = 256;
constexpr int kSmallRows = 512;
constexpr int64_t kSmallValues = 1 << 16, kMostBlocks = 1 << 14;

struct Scratch {
  SelectionState selection;
  Hinge parts[kMostParts];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct AddHinges {
  __device__ Hinge operator()(Hinge a, Hinge b) const {
    return {a.excess + b.excess, a.outside + b.outside, a.on + b.on};
  }
};

template <typename Real>
struct Objective {
  double nu;
  const Real* given_radius_squared;
  Real* distances;  // Each is then replaced by its weight.
  Real *loss, *radius_squared;
};

template <typename T, typename Real>
__device__ void write_distances(Matrix<const T> z, const Real* center, RowLayout layout, Real* distances) {
  const int64_t rows_at_once = threads_in_grid() / layout.lanes;
  for (int64_t first = 0; first < z.rows; first += rows_at_once) {  // Whole warps stay in step for the shuffles.
    const int64_t row = first + thread_in_grid() / layout.lanes;
    Real part = 0;
    if (row < z.rows) {
      part = layout.packed ? part_of_distance<16 / sizeof(T)>(z[row], center, z.columns, layout.lanes)
                           : part_of_distance<1>(z[row], center, z.columns, layout.lanes);
    }
    const Real distance = reduce_lanes(part, layout.lanes, Plus{});
    if (row < z.rows && threadIdx.x % layout.lanes == 0) distances[row] = distance;
  }
}

template <typename Real>
__device__ Hinge hinge_of_block(const Real* distances, int64_t rows, Real radius_squared) {
  Hinge hinge;
  for (int64_t row = thread_in_grid(); row < rows; row += threads_in_grid()) {
    const Real distance = distances[row];
    hinge.excess += distance <= radius_squared ? 0.0 : static_cast<double>(distance) - radius_squared;
    hinge.outside += distance > radius_squared, hinge.on += distance == radius_squared;
  }
  return reduce_block(hinge, AddHinges{});
}

template <typename Real>
__device__ void conclude(Objective<Real> objective, int64_t rows, Real radius_squared, Hinge hinge) {
  const SoftBoundary<Real> boundary(radius_squared, !objective.given_radius_squared, hinge, rows, objective.nu);
  if (thread_in_grid() == 0) *objective.loss = boundary.loss;
  if (thread_in_grid() == 0 && objective.given_radius_squared) *objective.radius_squared = radius_squared;
  for (int64_t row = thread_in_grid(); row < rows; row += threads_in_grid()) {
    objective.distances[row] = boundary.weight(objective.distances[row]);
  }
}

template <typename Real>
__device__ Real radius_of(Objective<Real> objective) {
  return objective.given_radius_squared ? *objective.given_radius_squared : *objective.radius_squared;
}

// One thread for each row counts the rows above it, which for so few is quicker than passes over digits.
template <typename Real>
__device__ void select_in_block(const Real* distances, int rows, int rank, Real* result) {
  __shared__ Real values[kSmallRows];
  const int row = threadIdx.x;
  if (row < rows) values[row] = distances[row];
  __syncthreads();
  if (row >= rows) return;
  int before = 0;
  bool any_nan = false;
  for (int other = 0; other < rows; ++other) {
    before += values[other] > values[row] || (values[other] == values[row] && other < row);
    any_nan |= values[other] != values[other];
  }
  if (any_nan || rank == rows) {
    if (row == 0) *result = any_nan ? Real(NAN) : Real(0);
  } else if (before == rank) {
    *result = values[row];
  }
}

template <typename T, typename Real>
__global__ void __launch_bounds__(kSmallRows, 1)
    small_loss(Matrix<const T> z, const Real* center, RowLayout layout, Objective<Real> objective) {
  write_distances(z, center, layout, objective.distances);
  __syncthreads();  // Every distance is written.
  if (!objective.given_radius_squared) {
    select_in_block(objective.distances, int(z.rows), int(rows_outside(z.rows, objective.nu)),
                    objective.radius_squared);
    __syncthreads();
  }
  const Real radius_squared = radius_of(objective);
  conclude(objective, z.rows, radius_squared, hinge_of_block(objective.distances, z.rows, radius_squared));
}

template <typename T, typename Real>
__global__ void all_distances(Matrix<const T> z, const Real* center, RowLayout layout, Real* distances) {
  write_distances(z, center, layout, distances);
}

template <typename Real>
__global__ void partial_hinges(Objective<Real> objective, int64_t rows, Hinge* parts) {
  const Hinge hinge = hinge_of_block(objective.distances, rows, radius_of(objective));
  if (threadIdx.x == 0) parts[blockIdx.x] = hinge;
}

template <typename Real>
__global__ void conclude_from_parts(Objective<Real> objective, int64_t rows, const Hinge* parts) {
  const Hinge hinge = reduce_block(threadIdx.x < gridDim.x ? parts[threadIdx.x] : Hinge{}, AddHinges{});
  conclude(objective, rows, radius_of(objective), hinge);
}

template <typename T, typename Real>
__global__ void all_gradients(Matrix<const T> z, const Real* center, RowLayout layout,
                              DistanceDerivative<Real> derivative, Matrix<T> gradient) {
  for (int64_t row = thread_in_grid() / layout.lanes; row < z.rows; row += threads_in_grid() / layout.lanes) {
    const Real slope = derivative.slope(row);
    if (layout.packed) {
      write_gradient<16 / sizeof(T)>(z[row], center, z.columns, layout.lanes, slope, gradient[row]);
    } else {
      write_gradient<1>(z[row], center, z.columns, layout.lanes, slope, gradient[row]);
    }
  }
}

int64_t blocks_for(int64_t rows, RowLayout layout) {
  return std::min(divide_up(rows * layout.lanes, kThreads), kMostBlocks);
}

template <typename T, typename Real>
void evaluate(Matrix<const T> z, const Real* center, Objective<Real> objective, Context context) {
  if (z.rows <= kSmallRows && z.rows * z.columns <= kSmallValues) {
    return launch(small_loss<T, Real>, 1, kSmallRows, context, z, center, RowLayout::of(z), objective);
  }
  Loss<T>::squared_distance(z, center, objective.distances, context);
  if (!objective.given_radius_squared) {
    Loss<T>::radius_squared(objective.distances, z.rows, objective.nu, objective.radius_squared, context);
  }
  Hinge* parts = static_cast<Scratch*>(context.scratch)->parts;
  const int64_t blocks = std::min<int64_t>(divide_up(z.rows, 4 * kThreads), kMostParts);
  launch(partial_hinges<Real>, blocks, kThreads, context, objective, z.rows, parts);
  launch(conclude_from_parts<Real>, blocks, kThreads, context, objective, z.rows, parts);
}

}  // namespace

template <typename T>
void Loss<T>::squared_distance(Matrix<const T> z, const Real* center, Real* distances, Context context) {
  const RowLayout layout = RowLayout::of(z);
  launch(all_distances<T, Real>, blocks_for(z.rows, layout), kThreads, context, z, center, layout, distances);
}

template <typename T>
void Loss<T>::radius_squared(const Real* distances, int64_t rows, double nu, Real* radius_squared, Context context) {
  SelectionState* state = &static_cast<Scratch*>(context.scratch)->selection;
  select_largest(distances, rows, rows_outside(rows, nu), state, radius_squared, context);
}

template <typename T>
void Loss<T>::soft_boundary(Matrix<const T> z, const Real* center, double nu, const Real* given_radius_squared,
                            SoftBoundaryOutput<Real> output, Context context) {
  evaluate(z, center, Objective<Real>{nu, given_radius_squared, output.weights, output.loss, output.radius_squared},
           context);
}

template <typename T>
void Loss<T>::distance_gradient(Matrix<const T> z, const Real* center, DistanceDerivative<Real> derivative,
                                Matrix<T> gradient, Context context) {
  const RowLayout layout = RowLayout::of(z, gradient.data);
  launch(all_gradients<T, Real>, blocks_for(z.rows, layout), kThreads, context, z, center, layout, derivative,
         gradient);
}

template struct Loss<float>;
template struct Loss<double>;
template struct Loss<Half>;
template struct Loss<BFloat16>;

}  // namespace fastsvdd::cuda
