// Everything that is compiled once for each `kLanes`. Each part builds on those before it, so their order matters.

#include "vectors.h"
#include "product.h"
#include "pixels.h"
#include "winograd.h"
#include "packing.h"
#include "convolution_task.h"
#include "attention_task.h"
