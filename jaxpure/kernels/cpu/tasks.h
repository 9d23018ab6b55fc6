// Everything that is compiled once for each `kLanes`. Each part builds on those before it, so their order matters.

#include "vectors.h"
#include "product.h"
#include "pixels.h"
#include "winograd.h"
#include "packing.h"
#include "few_tiles.h"
#include "convolution_task.h"
#include "small_product.h"
#include "attention_task.h"
#include "layer_norm_task.h"
#include "depthwise_task.h"
#include "slope_task.h"

constexpr Tasks kTasks = {pack, convolve, attend, normalize, convolve_depthwise, take_slope};
