// The tasks that threads run, for vectors of 4, 8 or 16 floats.

#pragma once

#include "attention.h"
#include "convolution.h"
#include "depthwise.h"
#include "layer_norm.h"
#include "slope.h"

namespace jaxpure {

// `scratch` is the thread's own working memory, and `shared` holds the packed weights if the plan shares them.
struct Tasks {
  void (*pack)(const Convolution&, Columns unit, const Packed&);
  void (*convolve)(const Convolution&, const Plan&, Index task, float* shared, float* scratch, float* strip_sums);
  void (*attend)(const Attention&, Index task, float* scratch);
  void (*normalize)(const LayerNorm&, Index task, float* scratch);
  void (*convolve_depthwise)(const Depthwise&, Index task, float* scratch);
  void (*take_slope)(const Slope&, Index task, float* scratch);
};

// The floats in this processor's widest vectors.
int widest_lanes();

Tasks tasks_for(int lanes);

}  // namespace jaxpure
