// What the layer norm's kernel computes, and how the work is divided. ../layer_norm.py has the same in plain JAX.

#pragma once

#include "sizes.h"

namespace jaxpure {

// (x - mean) / √(variance + epsilon) * scale + bias, along each row of `x`. The tangent pass takes a `change` of x to
// one of the result, and the backward pass the other way.
struct LayerNorm {
  Index rows, width;
  Pass pass;
  float epsilon;
  const float *x, *change, *scale, *bias;
  float* output;

  static constexpr Index kBlock = 64;  // The rows of one task.

  Index tasks() const { return divide_up(rows, kBlock); }
  Index scratch_size() const { return 0; }
};

}  // namespace jaxpure
