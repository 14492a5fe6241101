#include "cpu/loss.h"

#include <vector>

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/select.h"
#include "cpu/simd.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kElementsPerThread = 1 << 16;
constexpr int64_t kValuesPerSum = 1 << 10;  // Few enough to add up in float32.

// Writes scale × (a − b), and returns ‖a − b‖². There are several sums, so that none waits for its last addition.
template <typename T>
T scaled_difference(const T* a, const T* b, int64_t count, T scale, T* result) {
  Vector<T> squares[4] = {};
  int64_t at = 0;
  while (at + 4 * kLanes<T> <= count) {
    for (Vector<T>& part : squares) {
      const Vector<T> difference = load(a + at) - load(b + at);
      part += difference * difference;
      store(result + at, scale * difference);
      at += kLanes<T>;
    }
  }
  for (int64_t rest = at; rest < count; ++rest) result[rest] = scale * (a[rest] - b[rest]);
  return sum<T>(squares[0] + squares[1] + squares[2] + squares[3]) + squared_difference(a + at, b + at, count - at);
}

}  // namespace

template <Isa isa, typename T>
void Loss<isa, T>::squared_distance(Matrix<const T> z, const T* center, T* distances, Context context) {
  parallel_for(z.rows, threads_for(z.rows * z.columns, kElementsPerThread, context), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) distances[row] = squared_difference(z[row], center, z.columns);
  });
}

template <Isa isa, typename T>
void Loss<isa, T>::radius_squared(const T* distances, int64_t rows, double nu, T* radius_squared, Context context) {
  const int64_t outside = rows_outside(rows, nu);
  const T value = Select<isa, T>::largest(distances, rows, std::min(outside, rows - 1), context);
  *radius_squared = outside == rows && value == value ? 0 : value;
}

// The sums over rows are small beside the distances. On one thread they do not depend on the number of threads.
template <Isa isa, typename T>
double Loss<isa, T>::mean(const T* distances, int64_t rows) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t row = 0; row < rows; ++row) total += distances[row];
  return total / rows;
}

template <Isa isa, typename T>
Hinge Loss<isa, T>::hinge(const T* distances, int64_t rows, T radius_squared) {
  double excess = 0, outside = 0, on = 0;  // Counts in double are exact, and vectorise beside the sum.
  const double boundary = radius_squared;
#pragma omp simd reduction(+ : excess, outside, on)
  for (int64_t row = 0; row < rows; ++row) {
    const double distance = distances[row];
    excess += distance <= boundary ? 0.0 : distance - boundary;
    outside += distance > boundary ? 1.0 : 0.0;
    on += distance == boundary ? 1.0 : 0.0;
  }
  return {excess, static_cast<int64_t>(outside), static_cast<int64_t>(on)};
}

template <Isa isa, typename T>
void Loss<isa, T>::one_class(Matrix<const T> z, const T* center, T* loss, Matrix<T> gradient, Context context) {
  // Each block of rows has its own sum, so that the loss does not depend on the number of threads. The centre is
  // repeated for each row of a block, which makes the block one long row however few the columns are.
  const int64_t values = z.rows * z.columns, block = std::min(values, round_up(kValuesPerSum, z.columns));
  std::vector<T> sums(divide_up(values, block)), centers(block);
  for (int64_t at = 0; at < block; at += z.columns) std::copy_n(center, z.columns, &centers[at]);
  prefer_huge_pages(gradient.data, sizeof(T) * values);
  parallel_for(sums.size(), threads_for(values, kElementsPerThread, context), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      sums[at] = scaled_difference(z.data + at * block, centers.data(), std::min(block, values - at * block),
                                   2 / static_cast<T>(z.rows), gradient.data + at * block);
    }
  });
  *loss = static_cast<T>(mean(sums.data(), sums.size()) * sums.size() / z.rows);
}

template <Isa isa, typename T>
void Loss<isa, T>::soft_boundary(Matrix<const T> z, const T* center, double nu, const T* given_radius_squared,
                                 SoftBoundaryOutput<T> output, Context context) {
  T* const distances = output.weights;  // Each distance is then replaced by its weight.
  squared_distance(z, center, distances, context);
  if (given_radius_squared) {
    *output.radius_squared = *given_radius_squared;
  } else {
    radius_squared(distances, z.rows, nu, output.radius_squared, context);
  }
  const T boundary = *output.radius_squared;
  const SoftBoundary<T> objective(boundary, !given_radius_squared, hinge(distances, z.rows, boundary), z.rows, nu);
  *output.loss = objective.loss;
  for (int64_t row = 0; row < z.rows; ++row) distances[row] = objective.weight(distances[row]);
}

template <Isa isa, typename T>
void Loss<isa, T>::distance_gradient(Matrix<const T> z, const T* center, DistanceDerivative<T> derivative,
                                     Matrix<T> gradient, Context context) {
  prefer_huge_pages(gradient.data, sizeof(T) * z.rows * z.columns);
  parallel_for(z.rows, threads_for(z.rows * z.columns, kElementsPerThread, context), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T slope = derivative.slope(row);
      const T* __restrict from = z[row];
      T* __restrict to = gradient[row];
      if (slope == 0) {  // Rows inside a soft boundary, which are most rows, are not read again.
        std::fill_n(to, z.columns, T(0));
      } else {
        for (int64_t column = 0; column < z.columns; ++column) to[column] = slope * (from[column] - center[column]);
      }
    }
  });
}

template struct Loss<kIsa, float>;
template struct Loss<kIsa, double>;

}  // namespace fastsvdd::cpu
