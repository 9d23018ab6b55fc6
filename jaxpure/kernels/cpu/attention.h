// What the attention kernel computes, and how the work is divided. attention.py has the same in plain JAX.

#pragma once

#include "sizes.h"

namespace jaxpure {

enum class Pass : std::int32_t { kForward, kTangent, kBackward };

// `qkv` is [images, positions, heads, 3, width], and softmax(q kᵀ / √width) v is [images, positions, heads, width].
// The tangent pass takes a `change` of the first to one of the second, and the backward pass the other way.
struct Attention {
  Index images, positions, heads, width;
  Pass pass;
  const float *qkv, *change;
  float* output;
  Index queries = 0;  // Of one task, which lie in one image and head. No sum runs across tasks.

  static constexpr Index kBlock = 48;  // The rows that a product takes at a time.

  void divide_among(Index threads) {
    const Index parts = divide_up(threads, images * heads);
    queries = pass == Pass::kBackward ? positions : std::min<Index>(256, divide_up(positions, parts));
  }

  Index parts() const { return divide_up(positions, queries); }
  Index tasks() const { return images * heads * parts(); }

  // Working memory: two matrices of queries by keys, and a product's panels, rows and results.
  Index weights_size() const { return queries * odd(positions); }
  Index panels_size() const { return padded(positions) * padded(width); }
  Index block_size() const { return kBlock * odd(std::max(positions, width)); }
  Index scratch_size() const { return 2 * weights_size() + panels_size() + 2 * block_size(); }
};

}  // namespace jaxpure
