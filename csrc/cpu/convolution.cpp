#include "cpu/convolution.h"

#include <array>
#include <vector>

#include "cpu/padded_matrix.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/product.h"
#include "cpu/vector_math.h"

namespace fastsvdd::cpu {
namespace {

using Floats = Vector<float>;
constexpr int64_t kStep = kLanes<float>;  // Floats from one pixel to the next.
constexpr int kSide = 5, kBorder = 2, kTaps = kSide * kSide;
constexpr int64_t kVectorsPerThread = 1 << 15;

int64_t pixels(LaneImages images) { return images.height * images.width; }
float* plane(LaneImages images, int64_t group, int64_t channel) {
  return images.data + (group * images.channels + channel) * pixels(images) * kStep;
}

void expect_writes(float* data, LaneImages shape) {
  prefer_huge_pages(data, shape.groups * shape.channels * pixels(shape) * kStep * sizeof(float));
}

// One group's images inside a border of zeros.
struct Bordered {
  const float* data;
  int64_t channels, row_step, channel_step;
};

// Calls body(group, bordered) for each group.
void each_bordered(LaneImages input, int64_t outputs, Context context, auto body) {
  const int64_t row_step = (input.width + 2 * kBorder) * kStep;
  const int threads = threads_for(input.groups * input.channels * pixels(input) * outputs, kVectorsPerThread, context);
  PaddedMatrix<float> scratch(threads * input.channels, (input.height + 2 * kBorder) * row_step);
  parallel_tiles(input.groups, 1, threads, [&](Range group, int thread) {
    [[maybe_unused]] FlushSubnormals flush;
    for (int64_t channel = 0; channel < input.channels; ++channel) {
      for (int64_t y = 0; y < input.height; ++y) {
        std::copy_n(plane(input, group.begin, channel) + y * input.width * kStep, input.width * kStep,
                    scratch[thread * input.channels + channel] + (y + kBorder) * row_step + kBorder * kStep);
      }
    }
    body(group.begin, Bordered{scratch[thread * input.channels], input.channels, row_step, scratch.view().stride});
  });
}

// So many output channels, `points` pixels at a time.
template <int channels, int points>
void convolve_channels(Bordered input, const float* weights, LaneImages output, float* to) {
  const int64_t count = pixels(output), filter = input.channels * kTaps;
  for (int64_t first = 0, x = 0, y = 0; first < count; first += points) {
    const float* corners[points];
    for (int at = 0; at < points; ++at) {
      corners[at] = input.data + std::min(y, output.height - 1) * input.row_step + x * kStep;
      if (++x == output.width) x = 0, ++y;
    }
    Floats sums[channels][points] = {};
    for (int64_t line = 0; line < input.channels * kSide; ++line) {
      const int64_t offset = line / kSide * input.channel_step + line % kSide * input.row_step;
#pragma GCC unroll 1
      for (int tap = 0; tap < kSide; ++tap) {
#pragma GCC unroll 8
        for (int at = 0; at < points; ++at) {
          const Floats value = load(corners[at] + offset + tap * kStep);
#pragma GCC unroll 4
          for (int to = 0; to < channels; ++to) sums[to][at] += weights[to * filter + line * kSide + tap] * value;
        }
      }
    }
#pragma GCC unroll 8
    for (int at = 0; at < points; ++at) {
#pragma GCC unroll 4
      for (int channel = 0; channel < channels; ++channel) {
        if (first + at < count) store(to + (channel * count + first + at) * kStep, sums[channel][at]);
      }
    }
  }
}

// The gradient of so many output channels' filters, a line of five weights at a time.
template <int channels>
void differentiate_channels(Bordered input, LaneImages output, const float* gradient, float* to) {
  for (int64_t line = 0; line < input.channels * kSide; ++line) {
    Floats sums[channels][kSide] = {};
    const float* upstream = gradient;
    for (int64_t y = 0; y < output.height; ++y) {
      const float* from = input.data + line / kSide * input.channel_step + (line % kSide + y) * input.row_step;
      for (int64_t x = 0; x < output.width; ++x, from += kStep, upstream += kStep) {
#pragma GCC unroll 4
        for (int channel = 0; channel < channels; ++channel) {
          const Floats value = load(upstream + channel * pixels(output) * kStep);
#pragma GCC unroll 5
          for (int tap = 0; tap < kSide; ++tap) sums[channel][tap] += value * load(from + tap * kStep);
        }
      }
    }
#pragma GCC unroll 4
    for (int channel = 0; channel < channels; ++channel) {
#pragma GCC unroll 5
      for (int tap = 0; tap < kSide; ++tap) {
        to[channel * input.channels * kTaps + line * kSide + tap] = sum<float>(sums[channel][tap]);
      }
    }
  }
}

// Calls body(group, channel, real), where `real` is 1 in the lanes that hold an image and 0 in the others.
void each_plane(LaneImages images, int64_t count, Context context, auto body) {
  const int64_t planes = images.groups * images.channels;
  parallel_for(planes, threads_for(planes * pixels(images), kVectorsPerThread / 8, context),
               [&](int64_t at, int64_t end) {
                 for (; at < end; ++at) {
                   Floats real{};
                   for (int lane = 0; lane < kStep; ++lane) real[lane] = at / images.channels * kStep + lane < count;
                   body(at / images.channels, at % images.channels, real);
                 }
               });
}

// For each channel, the sums over the batch of two terms(channel, offset of a pixel, real), divided by `count`.
std::vector<std::array<double, 2>> channel_means(LaneImages images, Normalisation norm, int64_t count, Context context,
                                                 auto terms) {
  std::vector<std::array<double, 2>> parts(images.groups * images.channels), means(images.channels);
  each_plane(images, norm.images, context, [&](int64_t group, int64_t channel, Floats real) {
    const int64_t first = plane(images, group, channel) - images.data;
    Floats sums[2] = {};
    for (int64_t at = 0; at < pixels(images); ++at) {
      const std::array<Floats, 2> pair = terms(channel, first + at * kStep);
      sums[0] += pair[0], sums[1] += pair[1];
    }
    parts[group * images.channels + channel] = {sum<float>(sums[0] * real), sum<float>(sums[1] * real)};
  });
  for (size_t at = 0; at < parts.size(); ++at) {
    for (int term : {0, 1}) means[at % images.channels][term] += parts[at][term] / count;
  }
  return means;
}

// Calls body(offset of an output pixel, offsets of the input pixels behind it) within a plane.
template <typename Body>
FASTSVDD_INLINE void each_window(LaneImages input, LaneImages output, Body body) {
  const int64_t below = input.width * kStep;
  for (int64_t y = 0, at = 0; y < output.height; ++y) {
    for (int64_t x = 0; x < output.width; ++x, at += kStep) {
      const int64_t corner = 2 * (y * below + x * kStep);
      body(at, std::array{corner, corner + kStep, corner + below, corner + below + kStep});
    }
  }
}

FASTSVDD_INLINE Floats largest_in(const float* from, auto window) {
  Floats largest = load(from + window[0]);
  for (size_t at = 1; at < window.size(); ++at) largest = larger(load(from + window[at]), largest);
  return largest;
}

}  // namespace

template <Isa isa>
int Convolution<isa>::lanes() {
  return kStep;
}

template <Isa isa>
void Convolution<isa>::convolve(LaneImages input, const float* weights, LaneImages output, Context context) {
  expect_writes(output.data, output);
  each_bordered(input, output.channels, context, [&](int64_t group, Bordered bordered) {
    const int64_t filter = input.channels * kTaps;
    int64_t at = 0;
    for (; at + kTileVectors <= output.channels; at += kTileVectors) {
      convolve_channels<kTileVectors, kTileRows>(bordered, weights + at * filter, output, plane(output, group, at));
    }
    for (; at < output.channels; ++at)
      convolve_channels<1, 8>(bordered, weights + at * filter, output, plane(output, group, at));
  });
}

template <Isa isa>
void Convolution<isa>::weight_gradient(LaneImages input, LaneImages gradient, float* parts, Context context) {
  each_bordered(input, gradient.channels, context, [&](int64_t group, Bordered bordered) {
    const auto part = [&](int64_t channel) {
      return parts + (group * gradient.channels + channel) * input.channels * kTaps;
    };
    int64_t at = 0;
    for (; at + kTileVectors <= gradient.channels; at += kTileVectors) {
      differentiate_channels<kTileVectors>(bordered, gradient, plane(gradient, group, at), part(at));
    }
    for (; at < gradient.channels; ++at)
      differentiate_channels<1>(bordered, gradient, plane(gradient, group, at), part(at));
  });
}

template <Isa isa>
void Convolution<isa>::measure(LaneImages input, Normalisation norm, Context context) {
  // Sums are about one of the channel's values, so that the variance does not cancel.
  const auto origin = [=](int64_t channel) { return plane(input, 0, channel)[pixels(input) / 2 * kStep]; };
  const auto means = channel_means(input, norm, norm.images * pixels(input), context, [=](int64_t channel, int64_t at) {
    const Floats value = load(input.data + at) - origin(channel);
    return std::array{value, value * value};
  });
  for (int64_t channel = 0; channel < input.channels; ++channel) {
    const auto [first, second] = means[channel];
    norm.mean[channel] = origin(channel) + first, norm.variance[channel] = std::max(second - first * first, 0.0);
  }
}

// Normalising and the activation both keep order, so pooling goes first and they see a quarter of the pixels.
template <Isa isa>
void Convolution<isa>::normalise(LaneImages input, Normalisation norm, LaneImages output, Context context) {
  each_plane(input, norm.images, context, [=](int64_t group, int64_t channel, Floats real) {
    const float *from = plane(input, group, channel), mean = norm.mean[channel];
    const Floats scale = real / std::sqrt(norm.variance[channel] + norm.epsilon);
    each_window(input, output, [=, to = plane(output, group, channel)](int64_t at, auto window) {
      store(to + at, leaky_relu((largest_in(from, window) - mean) * scale, norm.slope));
    });
  });
}

// With z the normalised input and g the gradient in it, the input's is (g − mean(g) − z mean(gz))/σ. The activation is
// homogeneous, so gz equals the output times its gradient.
template <Isa isa>
void Convolution<isa>::normalise_backward(LaneImages input, Normalisation norm, LaneImages output,
                                          const float* output_gradient, float* input_gradient, Context context) {
  expect_writes(input_gradient, input);
  const auto passed = [=](int64_t at) {
    return load(output_gradient + at) * (load(output.data + at) > 0 ? 1.0f : norm.slope);
  };
  const auto means = channel_means(output, norm, norm.images * pixels(input), context, [=](int64_t, int64_t at) {
    return std::array{passed(at), load(output_gradient + at) * load(output.data + at)};
  });
  each_plane(input, norm.images, context, [&](int64_t group, int64_t channel, Floats real) {
    const float *from = plane(input, group, channel), mean = norm.mean[channel];
    const float inverse = 1 / std::sqrt(norm.variance[channel] + norm.epsilon);
    const Floats scale = real * inverse, shift = scale * static_cast<float>(means[channel][0]);
    const Floats slope = scale * static_cast<float>(inverse * means[channel][1]);
    float* to = input_gradient + (from - input.data);
    for (int64_t at = 0; at < pixels(input) * kStep; at += kStep)
      store(to + at, (mean - load(from + at)) * slope - shift);
    each_window(input, output, [=, first = plane(output, group, channel) - output.data](int64_t at, auto window) {
      const Floats largest = largest_in(from, window);
      Floats left = passed(first + at) * scale;  // Of equal pixels, the first takes it all, as in torch.
      for (int64_t pixel : window) {
        const Floats taken = load(from + pixel) == largest ? left : 0.0f;
        store(to + pixel, load(to + pixel) + taken);
        left -= taken;
      }
    });
  });
}

template struct Convolution<kIsa>;

}  // namespace fastsvdd::cpu
