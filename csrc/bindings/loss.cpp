#include "cpu/loss.h"

#include "bindings/dispatch.h"
#include "cuda/loss.h"

namespace fastsvdd::bindings {
namespace {

// (dtype, z, rows, columns, center): the arguments that all but one of the operators share.
using Batch = std::tuple<int, Address, int64_t, int64_t, Address>;

template <typename Body>
void with_backend(int dtype, Context context, Body body) {
  if (!context.on_cuda()) return on_cpu<cpu::Loss>(dtype, body);
#ifdef FASTSVDD_CUDA
  if (dtype == kFloat16) return body(cuda::Loss<cuda::Half>{});
  if (dtype == kBFloat16) return body(cuda::Loss<cuda::BFloat16>{});
  with_dtype(dtype, [&]<typename T>(T) { body(cuda::Loss<T>{}); });
#else
  throw std::runtime_error("fastsvdd was built without CUDA");
#endif
}

// Calls body(backend, z, center, context).
template <typename Body>
void with_batch(Batch batch, Place place, Body body) {
  const Context context = context_of(place);
  with_backend(std::get<0>(batch), context, [&]<typename Backend>(Backend backend) {
    const auto [dtype, z, rows, columns, center] = batch;
    using Input = const typename Backend::Input;
    body(backend, Matrix<Input>{pointer<Input>(z), rows, columns}, pointer<const typename Backend::Real>(center),
         context);
  });
}

void squared_distance(Batch batch, Address distances, Place place) {
  with_batch(batch, place, [&]<typename Real>(auto backend, auto z, const Real* center, Context context) {
    backend.squared_distance(z, center, pointer<Real>(distances), context);
  });
}

void radius_squared(int dtype, Address distances, int64_t rows, double nu, Address result, Place place) {
  const Context context = context_of(place);
  with_backend(dtype, context, [&]<typename Backend>(Backend backend) {
    using Real = typename Backend::Real;
    backend.radius_squared(pointer<const Real>(distances), rows, nu, pointer<Real>(result), context);
  });
}

// Only for the CPU.
void one_class_with_gradient(Batch batch, Address loss, Address gradient, int threads) {
  on_cpu<cpu::Loss>(std::get<0>(batch), [&]<typename Backend>(Backend backend) {
    using T = typename Backend::Real;
    const auto [dtype, z, rows, columns, center] = batch;
    backend.one_class({pointer<const T>(z), rows, columns}, pointer<const T>(center), pointer<T>(loss),
                      {pointer<T>(gradient), rows, columns}, {threads});
  });
}

void soft_boundary_loss(Batch batch, double nu, Address given, Address loss, Address radius, Address weights,
                        Place place) {
  with_batch(batch, place, [&]<typename Real>(auto backend, auto z, const Real* center, Context context) {
    backend.soft_boundary(z, center, nu, pointer<const Real>(given),
                          {pointer<Real>(loss), pointer<Real>(radius), pointer<Real>(weights)}, context);
  });
}

void distance_gradient(Batch batch, Address weights, Address upstream, Address gradient, Place place) {
  with_batch(
      batch, place,
      [&]<typename Input, typename Real>(auto backend, Matrix<const Input> z, const Real* center, Context context) {
        backend.distance_gradient(z, center, {pointer<const Real>(weights), pointer<const Real>(upstream)},
                                  {pointer<Input>(gradient), z.rows, z.columns}, context);
      });
}

}  // namespace

void bind_loss(py::module_& module) {
  module.attr("scratch_bytes") = cuda::kScratchBytes;
  module.def("whole_share", whole_share);
  module.def("squared_distance", squared_distance, WithoutGil());
  module.def("radius_squared", radius_squared, WithoutGil());
  module.def("one_class_with_gradient", one_class_with_gradient, WithoutGil());
  module.def("soft_boundary_loss", soft_boundary_loss, WithoutGil());
  module.def("distance_gradient", distance_gradient, WithoutGil());
}

}  // namespace fastsvdd::bindings
