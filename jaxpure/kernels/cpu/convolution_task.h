// One task of a convolution: read a block of strips into cache, multiply, and write it out.

// Every plane's `rows` rows of `in`, times the slice's columns of that plane's weights. These are stored as the
// forward pass's panels. A panel of the backward pass is made of one square from each of them.
void multiply_planes(const Convolution& p, const Plan& plan, const Scratch& sizes, const Slice& slice, Index rows,
                     const float* in, float* out, float* transposed) {
  const Index depth = padded(p.channels_in), width = padded(p.channels_out), columns = padded(slice.channels);
  const Index per_channel = p.backward ? kPanel : depth;  // How far apart the weights of output channels start.
  for (Index plane = 0; plane < plan.planes; ++plane, in += sizes.in_plane, out += sizes.out_plane) {
    const float* weights = p.weights + plane * depth * width + slice.first * per_channel;
    for (Index column = 0; column < columns; column += kWide) {
      const Index wide = std::min(kWide, columns - column);
      const float* panels = weights + column * per_channel;
      const float* next = column + wide < columns ? panels + wide * per_channel : weights + depth * width;
      Product at = {in, sizes.in_row, depth, panels, out + column, sizes.out_row, next, kLinesAhead * kPanel};
      if (p.backward) {
        for (Index c = 0; c < wide; c += kPanel) {
          for (Index d = 0; d < depth; d += kPanel) {
            transpose_square(panels + d * width + c * kPanel, kPanel, transposed + c * depth + d * kPanel, kPanel);
          }
        }
        at.columns = transposed, at.ahead_step = width * kPanel;
      }
      multiply_panels(at, rows, wide, kLinesAhead * per_channel);
    }
  }
}

void convolve(const Convolution& p, const Plan& plan, Index task, float* scratch, float* strip_sums) {
  const Scratch sizes(p, plan);
  float *in = scratch, *out = in + plan.planes * sizes.in_plane;
  float *pixels = out + plan.planes * sizes.out_plane, *panels = pixels + sizes.pixels;
  const Index block = task / plan.slices, first = plan.first_strip(block), last = plan.first_strip(block + 1);
  Slice slice = {};
  slice.first = plan.first_channel(task % plan.slices);
  slice.channels = std::min(p.channels_out, plan.first_channel(task % plan.slices + 1)) - slice.first;

  Lines lines;
  for (Index i = 0; i < 6; ++i) lines[i] = pixels + i * sizes.pixels / 6;
  Index rows = 0;
  for (Index index = first; index < last; ++index) {
    const Strip strip = plan.strip(index);
    if (p.winograd) {
      const bool follows = index > first && plan.line_strips == 1 && strip.y > 0;
      read_tiles(p, sizes, strip, follows, lines, in + rows * sizes.in_row);
    } else {
      read_pixels(p, strip.image, strip.x, strip.rows, in + rows * sizes.in_row, sizes.in_row);
    }
    rows += strip.rows;
  }

  multiply_planes(p, plan, sizes, slice, rows, in, out, panels);

  for (Index index = first; index < last; ++index) {
    const Strip strip = plan.strip(index);
    slice.sums = strip_sums + 2 * index * padded(p.channels_out) + slice.first;
    slice.second_sums = slice.sums + padded(p.channels_out);
    std::fill_n(slice.sums, padded(slice.channels), 0.f);
    std::fill_n(slice.second_sums, padded(slice.channels), 0.f);
    if (p.winograd) {
      write_tiles(p, sizes, strip, slice, out, pixels);
    } else {
      write_pixels(p, slice, strip.image, strip.x, strip.rows, out, sizes.out_row);
    }
    out += strip.rows * sizes.out_row;
  }
}
