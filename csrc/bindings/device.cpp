// The tiled operators on a GPU. fastsvdd.ops has checked every address.
#ifdef FASTSVDD_CUDA
#include "cuda/device.h"

#include <optional>

#include "bindings/kernel_function.h"
#include "cuda/nearest.h"

namespace fastsvdd::bindings {
namespace {

using DeviceMatrix = std::tuple<Address, int64_t, int64_t>;  // (data, rows, columns)

using PairFields = std::tuple<int, DeviceMatrix, DeviceMatrix>;  // (dtype, queries, support)

template <typename T>
Matrix<const T> matrix_at(DeviceMatrix fields) {
  return {pointer<const T>(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)};
}

// Calls body(cuda::Pairs<T>).
template <typename Body>
void with_pairs(PairFields fields, Body body) {
  with_dtype(std::get<0>(fields), [&]<typename T>(T) {
    const auto all = [](DeviceMatrix rows) {
      return cuda::Points<T>{matrix_at<T>(rows), {nullptr, std::get<1>(rows)}};
    };
    body(cuda::Pairs<T>{all(std::get<1>(fields)), all(std::get<2>(fields))});
  });
}

void coordinates(int from_dtype, DeviceMatrix rows, FunctionFields function, Address origin, int dtype, Address to,
                 Place place) {
  const Table table = from_dtype == kFloat32 ? Table(matrix_at<float>(rows)) : Table(matrix_at<double>(rows));
  with_dtype(dtype, [&]<typename T>(T) {
    cuda::Kernels<T>::coordinates(table, function_of(function), pointer<double>(origin), pointer<T>(to),
                                  context_of(place));
  });
}

// With exclusions, which may have no columns, it gives the sums' logarithms.
void sums(PairFields fields, Address weights, FunctionFields function, std::optional<DeviceMatrix> excluded,
          Address results, Place place) {
  with_pairs(fields, [&]<typename T>(cuda::Pairs<T> pairs) {
    if (excluded) {
      cuda::Kernels<T>::log_sum(pairs, pointer<double>(weights), function_of(function), matrix_at<int64_t>(*excluded),
                                pointer<double>(results), context_of(place));
    } else {
      cuda::Kernels<T>::sum(pairs, pointer<double>(weights), function_of(function), pointer<double>(results),
                            context_of(place));
    }
  });
}

void nearest(PairFields fields, Address distances, Address indices, Place place) {
  with_pairs(fields, [&]<typename T>(cuda::Pairs<T> pairs) {
    require(pairs.support.rows.count < (int64_t{1} << 31), "a GPU searches fewer than 2³¹ centres");
    cuda::find_nearest(pairs, {pointer<double>(distances), pointer<int64_t>(indices)}, context_of(place));
  });
}

}  // namespace

void bind_device(py::module_& module) {
  module.def("device_obstacle", cuda::obstacle, WithoutGil());
  module.def("device_coordinates", coordinates, WithoutGil());
  module.def("device_sums", sums, WithoutGil());
  module.def("device_nearest", nearest, WithoutGil());
}

}  // namespace fastsvdd::bindings
#endif
