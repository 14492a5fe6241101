#pragma once

#include "bindings/arrays.h"
#include "core/kernel.h"

namespace fastsvdd::bindings {

// (kind, gamma, coef0, degree)
using FunctionFields = std::tuple<int, double, double, int>;

inline KernelFunction function_of(FunctionFields fields) {
  const auto [kind, gamma, coef0, degree] = fields;
  require(0 <= kind && kind <= KernelFunction::kPrecomputed, "unknown kernel");
  return {static_cast<KernelFunction::Kind>(kind), gamma, coef0, degree};
}

}  // namespace fastsvdd::bindings
