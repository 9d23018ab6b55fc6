// What the fused convolution computes, and how the work is divided. plain_fused.py has the same operation in plain JAX.
//
// A value's arithmetic never depends on the division: a product adds its input channels in order, and an image's
// sums add its strips in order. So neither the threads nor the other images of the batch change a bit of a result.
//
// Each call packs the layer's own kernel, once. No copy outlives the call, so none can miss an edit of the weights.

#pragma once

#include "sizes.h"

namespace jaxpure {

enum class Activation : std::int32_t { kNone, kSilu, kRelu, kGelu };

// activation(x * gain + shift), with a gain and a shift for each image and channel. Both may be null.
struct Normalized {
  const float* x = nullptr;
  const float* gain = nullptr;
  const float* shift = nullptr;
  Activation activation = Activation::kNone;
};

// Images are NHWC, and "in" and "out" are those of this call. A null operand is left out.
//
// Forward:  output = (convolve(input) * gain + bias + residual) * scale, then ReLU if asked.
//           `sums` gets each image's and channel's sum of the output, and of its square.
// Backward: the input is the cotangent of a convolution whose own input was `primal`. The output is the cotangent
//           of `primal.x`, and `sums` gets those of `primal.shift` and `primal.gain`.
struct Convolution {
  Index images, height, width, channels_in, channels_out;
  bool winograd;  // 3x3 with zero padding; otherwise 1x1.
  bool backward;
  Normalized input, primal;
  const float* kernel;  // As the layer holds it: [side, side, in, out] of the forward pass.
  const float* gain = nullptr;  // [channels_out]
  const float* bias = nullptr;  // [images, channels_out]
  const float* residual = nullptr;
  float scale = 1;
  bool relu = false;
  float* output;
  float* sums;  // [images, 2, channels_out]
};

// A run of 4x4 tiles from left to right, or for 1x1 a run of pixels. Each is a row of the matrix products.
struct Strip {
  Index image, y, x, rows;
};

// The output channels that slices are made of: a pair of panels, as the widest vectors take them.
constexpr Index kUnit = 2 * kPanel;

// A range of output channels, in whole panels.
struct Columns {
  Index first, count;
};

// Some columns of the weights' matrices, 36 of Winograd's or the one of a 1x1, each cut into panels.
struct Packed {
  Columns columns;
  Index depth;
  float* data;

  Index plane() const { return odd(depth * columns.count); }
  float* panel(Index column) const { return data + (column - columns.first) * depth; }
};

// Strips depend on the image's size alone. A task takes a block of strips and a slice of the output channels.
//
// Several blocks share weights that were all packed beforehand. With a single block, each task packs its own slice's,
// a unit at a time, and multiplies by them while they are in cache.
struct Plan {
  Index planes;      // Matrix products per block.
  Index strip_rows;  // At most.
  Index line_rows;   // Tiles across an image, or all its pixels.
  Index line_strips, image_strips, strips;
  Index blocks, slices;
  Index units, depth, width;  // Of all weights, with their padding.
  bool reads_in_place;        // Whether the products take their rows straight from the images.

  Plan(const Convolution& p, Index threads) {
    planes = p.winograd ? 36 : 1;
    line_rows = p.winograd ? divide_up(p.width, 4) : p.height * p.width;
    strip_rows = std::min<Index>(line_rows, p.winograd ? 16 : 32);
    line_strips = divide_up(line_rows, strip_rows);
    image_strips = line_strips * (p.winograd ? divide_up(p.height, 4) : 1);
    strips = p.images * image_strips;
    units = divide_up(p.channels_out, kUnit), depth = padded(p.channels_in), width = padded(p.channels_out);
    // Rows that lie a multiple of 4 KiB apart would compete for the same cache sets.
    const bool is_plain = !p.winograd && !p.input.gain && p.input.activation == Activation::kNone;
    reads_in_place = is_plain && depth == p.channels_in && depth % 1024 != 0;

    // Each block reads all weights, which favours large blocks; its own rows should stay in cache.
    constexpr Index kMostRows = 96;
    const Index balanced = 3 * depth * width / (4 * (depth + width));
    const Index block_rows = p.winograd ? std::clamp<Index>(balanced, 24, kMostRows) : kMostRows;
    blocks = divide_up(strips, divide_up(block_rows, strip_rows));
    if (strips * strip_rows <= kMostRows && units >= threads) {
      blocks = 1;
    } else if (blocks >= threads) {
      blocks = std::min(strips, divide_up(blocks, threads) * threads);
    } else {
      blocks = std::clamp<Index>(4 * strips * strip_rows / block_rows, blocks, std::min(strips, threads));
    }
    slices = std::min(units, divide_up(threads, blocks));
  }

  Index tasks() const { return blocks * slices; }
  Index first_strip(Index block) const { return block * strips / blocks; }
  bool shares_weights() const { return blocks > 1; }
  Packed shared(float* data) const { return {{0, width}, depth, data}; }
  Index shared_size() const { return shares_weights() ? planes * shared(nullptr).plane() : 0; }

  // Whether the weights are not packed at all, as few_tiles.h explains.
  bool has_few_tiles() const { return planes > 1 && blocks == 1 && strips * strip_rows <= 16; }

  // The columns of one among so many slices.
  Columns columns(Index slice, Index among) const {
    const Index first = slice * units / among * kUnit;
    return {first, std::min(width, (slice + 1) * units / among * kUnit) - first};
  }

  Strip strip(Index index) const {
    const Index within = index % image_strips, start = within % line_strips * strip_rows;
    const Index side = planes > 1 ? 4 : 1;
    return {index / image_strips, within / line_strips * side, start * side, std::min(strip_rows, line_rows - start)};
  }
};

// A thread's working memory, counted in floats.
struct Scratch {
  Index in_row, in_plane, out_row, out_plane, pixels, panels, size;

  Scratch(const Convolution& p, const Plan& plan) {
    const Index rows = divide_up(plan.strips, plan.blocks) * plan.strip_rows;
    const Index out = std::min(padded(p.channels_out), divide_up(plan.units, plan.slices) * kUnit);
    in_row = plan.reads_in_place ? p.channels_in : odd(p.channels_in);
    in_plane = plan.reads_in_place ? 0 : odd(rows * in_row);
    out_row = odd(out), out_plane = odd(rows * out_row);
    pixels = p.winograd ? 6 * odd((4 * plan.strip_rows + 2) * std::max(in_row, out_row)) : 0;
    panels = plan.shares_weights() ? 0 : plan.planes * odd(plan.depth * (plan.has_few_tiles() ? rows : kUnit));
    size = plan.planes * (in_plane + out_plane) + pixels + panels;
  }
};

// Each strip's share of `Convolution::sums`, as [strips, 2, padded(channels_out)].
inline Index strip_sums_size(const Convolution& p, const Plan& plan) {
  return plan.strips * 2 * padded(p.channels_out);
}

inline void add_strip_sums(const Convolution& p, const Plan& plan, const float* strip_sums) {
  const Index width = padded(p.channels_out);
  for (Index line = 0; line < 2 * p.images; ++line) {
    const float* first = strip_sums + (line / 2 * plan.image_strips * 2 + line % 2) * width;
    for (Index channel = 0; channel < p.channels_out; channel += kPanel) {
      double total[kPanel] = {};
      for (Index strip = 0; strip < plan.image_strips; ++strip) {
        for (Index c = 0; c < kPanel; ++c) total[c] += first[strip * 2 * width + channel + c];
      }
      std::copy_n(total, std::min(kPanel, p.channels_out - channel), p.sums + line * p.channels_out + channel);
    }
  }
}

}  // namespace jaxpure
