// One task of a convolution: read a block of strips into cache, multiply, and write it out.

// Every plane's `rows` rows of `in`, times a part of that plane's weights. `out` starts at the part's first column.
void multiply_planes(const Plan& plan, const Scratch& sizes, const Packed& packed, const Window& part, Index rows,
                     const float* in, float* out) {
  for (Index plane = 0; plane < plan.planes; ++plane, in += sizes.in_plane, out += sizes.out_plane) {
    const float* weights = packed.at(part.first_in, part.first_out) + plane * packed.plane();
    for (Index column = 0; column < part.columns; column += kWide) {
      const Index wide = std::min(kWide, part.columns - column);
      const float* panels = weights + column * part.depth;
      const float* next = column + wide < part.columns ? panels + wide * part.depth : weights + packed.plane();
      Product at = {in + part.first_in, sizes.in_row, part.depth, panels, out + column, sizes.out_row, next,
                    kLinesAhead * kPanel};
      at.continues = part.first_in > 0, at.fetches_rows = column == 0;
      multiply_panels(at, rows, wide, kLinesAhead * part.depth);
    }
  }
}

// The same for weights that are yet to be packed, a window at a time, into `panels`.
void pack_and_multiply(const Convolution& p, const Plan& plan, const Scratch& sizes, const Window& part, Index rows,
                       const float* in, float* out, float* panels) {
  for (Index column = 0; column < part.columns; column += kUnit) {
    for (Index first_in = 0; first_in < part.depth; first_in += plan.window_depth()) {
      const Window window = {first_in, std::min(plan.window_depth(), part.depth - first_in), part.first_out + column,
                             std::min(kUnit, part.columns - column)};
      pack(p, window, {window, panels});
      multiply_planes(plan, sizes, {window, panels}, window, rows, in, out + column);
    }
  }
}

void convolve(const Convolution& p, const Plan& plan, Index task, float* shared, float* scratch, float* strip_sums) {
  const Scratch sizes(p, plan);
  float *in = scratch, *out = in + plan.planes * sizes.in_plane;
  float *pixels = out + plan.planes * sizes.out_plane, *panels = pixels + sizes.pixels;
  const Index block = task / plan.slices, first = plan.first_strip(block), last = plan.first_strip(block + 1);
  const Window weights = plan.columns(task % plan.slices, plan.slices);
  Slice slice = {};
  slice.first = weights.first_out;
  slice.channels = std::min(weights.columns, p.channels_out - slice.first);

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

  if (plan.shares_weights()) {
    multiply_planes(plan, sizes, plan.shared(shared), weights, rows, in, out);
  } else {
    pack_and_multiply(p, plan, sizes, weights, rows, in, out, panels);
  }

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
