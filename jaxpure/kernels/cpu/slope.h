// A cotangent's way back through SiLU(x * gain + shift), and that step's own transposed derivative, which the gradient
// of a gradient needs. ../slope.py has the same in plain JAX.

#pragma once

#include "sizes.h"

namespace jaxpure {

// Images are NHWC. `gain` and `shift` have a value for each image and channel.
//
// First order:  `to_x` and `sums` get the cotangents of x, shift and gain, from the `cotangent` of the activation.
// Second order: `of_x`, `of_gain` and `of_shift` are the cotangents of those three results. `to_x` and `sums` get the
//               cotangents of x, shift and gain again, and `to_cotangent` that of `cotangent`.
struct Slope {
  Index images, pixels, channels;
  const float *x, *gain, *shift, *cotangent;
  const float *of_x, *of_gain, *of_shift;  // Null in the first order.
  float *to_x, *to_cotangent;
  float* sums;  // [images, 2, channels]

  static constexpr Index kBlock = 128;  // The channels of one task, which takes all pixels of an image in order.

  Index blocks() const { return divide_up(channels, kBlock); }
  Index tasks() const { return images * blocks(); }
  Index scratch_size() const { return 0; }
};

}  // namespace jaxpure
