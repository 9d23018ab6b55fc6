// What the depthwise convolution computes, and how the work is divided. ../depthwise.py has the same in plain JAX.

#pragma once

#include "sizes.h"

namespace jaxpure {

// One axis of the images. Input pixels lie `spread` apart after `padding` zeros, of which there may be fewer than
// none. The kernel's taps lie `dilation` apart, and the output's pixels `stride` apart.
struct Axis {
  Index size, out_size, taps, stride, padding, spread, dilation;

  // How many places of the padded axis so many output pixels read.
  Index reach(Index pixels) const { return (pixels - 1) * stride + (taps - 1) * dilation + 1; }

  // The input pixel at a place of the padded axis, or -1 where there is a zero.
  Index pixel_at(Index place) const {
    const Index from_first = place - padding;
    if (from_first < 0 || from_first > (size - 1) * spread) return -1;
    return spread == 1 ? from_first : from_first % spread ? -1 : from_first / spread;
  }
};

// Each channel of NHWC images is cross-correlated with its own kernel, and gets its `bias` unless that is null.
// A task takes a band of one image's rows, and a group of its channels.
struct Depthwise {
  Index images, channels;
  Axis down, across;
  const float *x, *kernel, *bias;  // The kernel is [down.taps, across.taps, channels].
  float* output;

  static constexpr Index kBand = 16, kGroup = 6 * kPanel, kPixels = 8;

  Index bands() const { return divide_up(down.out_size, kBand); }
  Index groups() const { return divide_up(channels, kGroup); }
  Index tasks() const { return images * bands() * groups(); }

  // Working memory holds, for each panel of the group, its taps and then its padded pixels.
  Index taps() const { return down.taps * across.taps; }
  Index columns() const { return across.reach(divide_up(across.out_size, kPixels) * kPixels); }
  Index panel_size() const { return odd((taps() + down.reach(std::min(kBand, down.out_size)) * columns()) * kPanel); }
  Index scratch_size() const { return kGroup / kPanel * panel_size(); }
};

}  // namespace jaxpure
