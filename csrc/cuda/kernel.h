#pragma once

#include <memory>

#include "core/context.h"
#include "core/smo.h"

namespace fastsvdd::cuda {

// The rows of a matrix of coordinates that take part in a sum. The index is on the device too.
template <typename T>
struct Points {
  Matrix<const T> coordinates;
  Selection rows;
};

template <typename T>
struct Pairs {
  Points<T> queries, support;
};

// Kernel values in T. All pointers are to the device's memory.
template <typename T>
struct Kernels {
  // The rows as the kernel function wants them: for the Gaussian, centred on `origin`, and scaled so that γ is ln 2.
  static void coordinates(const Table& rows, KernelFunction function, const double* origin, T* to, Context context);

  // results[i] = Σⱼ weights[j] k(queryᵢ, supportⱼ), or for a Gaussian its logarithm without the excluded rows.
  static void sum(Pairs<T> pairs, const double* weights, KernelFunction function, double* results, Context context);
  static void log_sum(Pairs<T> pairs, const double* weights, KernelFunction function, Exclusions excluded,
                      double* results, Context context);

  // The points' square kernel matrix.
  static void fill(Points<T> points, KernelFunction function, T* matrix, Context context);
};

// Copies dense rows from the host to the device.
std::unique_ptr<Gram> make_gram(const Table& rows, KernelFunction function, const double* origin, Context context);

}  // namespace fastsvdd::cuda
