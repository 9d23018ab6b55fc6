// What the attention kernel computes, and how the work is divided. ../attention.py has the same in plain JAX.

#pragma once

#include "sizes.h"

namespace jaxpure {

// softmax(q kᵀ * scale + bias) v, which is [images, positions, heads, width]. A query whose bias hides all keys gives
// zeros. The tangent pass takes a `change` of `qkv` to one of the result, and the backward pass the other way.
struct Attention {
  Index images, positions, heads, width;
  Pass pass;
  const float *qkv, *change;
  float* output;
  bool heads_first = true;  // Whether `qkv` is [images, positions, heads, 3, width], and not [..., 3, heads, width].
  float scale = 1;
  const float* bias = nullptr;  // [biases, positions, positions]. The heads of all images take them in turn.
  Index biases = 0;
  Index queries = 0;  // Of one task, which lie in one image and head. No sum runs across tasks.

  void divide_among(Index threads) {
    const Index parts = divide_up(threads, images * heads);
    queries = pass == Pass::kBackward ? positions : std::min<Index>(256, divide_up(positions, parts));
  }

  Index parts() const { return divide_up(positions, queries); }
  Index tasks() const { return images * heads * parts(); }

  // Where a head's part begins in `qkv`: 0 for q, 1 for k and 2 for v.
  Index start(Index image, Index head, Index part) const {
    return (3 * image * positions * heads + (heads_first ? 3 * head + part : part * heads + head)) * width;
  }

  // Working memory: two matrices of queries by keys, and a product's panels.
  Index weights_size() const { return queries * odd(positions); }
  Index scratch_size() const { return 2 * weights_size() + padded(positions) * padded(width); }
};

}  // namespace jaxpure
