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
void Loss<isa, T>::one_class(Matrix<const T> z, const T* center, T* distances, T* loss, Context context) {
  squared_distance(z, center, distances, context);
  *loss = static_cast<T>(mean(distances, z.rows));
}

template <Isa isa, typename T>
void Loss<isa, T>::one_class_with_gradient(Matrix<const T> z, const T* center, T* loss, Matrix<T> gradient,
                                           Context context) {
  // Each block of rows has its own sum, so that the loss does not depend on the number of threads.
  const int64_t block = divide_up(kValuesPerSum, z.columns);
  std::vector<T> sums(divide_up(z.rows, block));
  const T slope = 2 / static_cast<T>(z.rows);
  prefer_huge_pages(gradient.data, sizeof(T) * z.rows * z.columns);
  const int threads = threads_for(z.rows * z.columns, kElementsPerThread, context);
  parallel_for(sums.size(), threads, [=, sums = sums.data()](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      Vector<T> squares{};
      T rest = 0;
      for (int64_t row = at * block; row < std::min(z.rows, (at + 1) * block); ++row) {
        int64_t column = 0;
        for (; column + kLanes<T> <= z.columns; column += kLanes<T>) {
          const Vector<T> difference = load(z[row] + column) - load(center + column);
          squares += difference * difference;
          store(gradient[row] + column, slope * difference);
        }
        for (; column < z.columns; ++column) {
          const T difference = z[row][column] - center[column];
          rest += difference * difference;
          gradient[row][column] = slope * difference;
        }
      }
      sums[at] = sum<T>(squares) + rest;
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
