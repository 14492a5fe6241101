// The layers of a narrow convolutional network.
//
// With few channels, vectors along the channels or along a row of pixels stay half empty. Here each lane of a vector
// belongs to another image, so every shape runs at full width. Lanes past the last image hold 0.
#pragma once

#include "core/context.h"
#include "core/portable.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// groups × channels × height × width × lanes.
struct LaneImages {
  float* data;
  int64_t groups, channels, height, width;
};

// Batch norm without affine terms, a leaky ReLU, and 2×2 max pooling.
struct Normalisation {
  int64_t images;
  float epsilon, slope;
  float *mean, *variance;  // For each channel.
};

template <Isa isa>
struct Convolution {
  static int lanes();

  // A 5×5 convolution with padding 2. `weights` is outputs × inputs × 5 × 5.
  static void convolve(LaneImages input, const float* weights, LaneImages output, Context context);

  // Writes each group's part of the weights' gradient.
  static void weight_gradient(LaneImages input, LaneImages output_gradient, float* parts, Context context);

  // Writes the batch's mean and variance into `norm`.
  static void measure(LaneImages input, Normalisation norm, Context context);

  static void normalise(LaneImages input, Normalisation norm, LaneImages output, Context context);

  // For a `norm` that `measure` took from this input.
  static void normalise_backward(LaneImages input, Normalisation norm, LaneImages output, const float* output_gradient,
                                 float* input_gradient, Context context);
};

}  // namespace fastsvdd::cpu
