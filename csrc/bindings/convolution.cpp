#include "cpu/convolution.h"

#include "bindings/dispatch.h"

namespace fastsvdd::bindings {
namespace {

using ImageFields = std::tuple<Address, int64_t, int64_t, int64_t, int64_t>;  // Of cpu::LaneImages.
using NormFields = std::tuple<int64_t, float, float, Address, Address>;       // Of cpu::Normalisation.

cpu::LaneImages images_of(ImageFields fields) {
  const auto [data, groups, channels, height, width] = fields;
  return {pointer<float>(data), groups, channels, height, width};
}

cpu::Normalisation norm_of(NormFields fields) {
  const auto [images, epsilon, slope, mean, variance] = fields;
  return {images, epsilon, slope, pointer<float>(mean), pointer<float>(variance)};
}

void convolve(ImageFields input, Address weights, ImageFields output, int threads) {
  with_isa([&](auto isa) {
    cpu::Convolution<isa>::convolve(images_of(input), pointer<float>(weights), images_of(output), {threads});
  });
}

void weight_gradient(ImageFields input, ImageFields gradient, Address parts, int threads) {
  with_isa([&](auto isa) {
    cpu::Convolution<isa>::weight_gradient(images_of(input), images_of(gradient), pointer<float>(parts), {threads});
  });
}

void channel_moments(ImageFields input, NormFields norm, int threads) {
  with_isa([&](auto isa) { cpu::Convolution<isa>::measure(images_of(input), norm_of(norm), {threads}); });
}

void normalise(ImageFields input, NormFields norm, ImageFields output, int threads) {
  with_isa([&](auto isa) {
    cpu::Convolution<isa>::normalise(images_of(input), norm_of(norm), images_of(output), {threads});
  });
}

void normalise_backward(ImageFields input, NormFields norm, ImageFields output, Address upstream, Address gradient,
                        int threads) {
  with_isa([&](auto isa) {
    cpu::Convolution<isa>::normalise_backward(images_of(input), norm_of(norm), images_of(output),
                                              pointer<float>(upstream), pointer<float>(gradient), {threads});
  });
}

}  // namespace

void bind_convolution(py::module_& module) {
  module.attr("lanes") = with_isa([](auto isa) { return cpu::Convolution<isa>::lanes(); });
  module.def("convolve", convolve, WithoutGil());
  module.def("weight_gradient", weight_gradient, WithoutGil());
  module.def("channel_moments", channel_moments, WithoutGil());
  module.def("normalise", normalise, WithoutGil());
  module.def("normalise_backward", normalise_backward, WithoutGil());
}

}  // namespace fastsvdd::bindings
