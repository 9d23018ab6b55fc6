// One task of a convolution: read a block of strips into cache, multiply, and write it out.

// Every plane's `rows` rows of `in`, times some columns of that plane's weights. `out` starts at the first of them.
void multiply_planes(const Plan& plan, const Scratch& sizes, const Packed& packed, Columns columns, Index rows,
                     const float* in, float* out) {
  for (Index plane = 0; plane < plan.planes; ++plane, in += sizes.in_plane, out += sizes.out_plane) {
    const float* weights = packed.panel(columns.first) + plane * packed.plane();
    for (Index column = 0; column < columns.count; column += kWide) {
      const Index wide = std::min(kWide, columns.count - column);
      const float* panels = weights + column * packed.depth;
      const float* next = column + wide < columns.count ? panels + wide * packed.depth : weights + packed.plane();
      Product at = {in, sizes.in_row, packed.depth, panels, out + column, sizes.out_row, next};
      if (column == 0 && plane + 1 < plan.planes) at.rows_ahead = sizes.in_plane;
      if (column == 0 && plan.reads_in_place) at.rows_ahead = kRows * sizes.in_row;
      multiply_panels(at, rows, wide, kLinesAhead * packed.depth);
    }
  }
}

void convolve(const Convolution& p, const Plan& plan, Index task, float* shared, float* scratch, float* strip_sums) {
  const Scratch sizes(p, plan);
  float* out = scratch + plan.planes * sizes.in_plane;
  float *pixels = out + plan.planes * sizes.out_plane, *panels = pixels + sizes.pixels;
  const Index block = task / plan.slices, first = plan.first_strip(block), last = plan.first_strip(block + 1);
  const Columns columns = plan.columns(task % plan.slices, plan.slices);
  Slice slice = {};
  slice.first = columns.first;
  slice.channels = std::min(columns.count, p.channels_out - slice.first);

  Lines lines;
  for (Index i = 0; i < 6; ++i) lines[i] = pixels + i * sizes.pixels / 6;
  Index rows = 0;
  for (Index index = first; index < last; ++index) {
    const Strip strip = plan.strip(index);
    if (p.winograd) {
      const bool follows = index > first && plan.line_strips == 1 && strip.y > 0;
      read_tiles(p, sizes, strip, follows, lines, scratch + rows * sizes.in_row);
    } else if (!plan.reads_in_place) {
      read_pixels(p, strip.image, strip.x, strip.rows, scratch + rows * sizes.in_row, sizes.in_row);
    }
    rows += strip.rows;
  }
  const Index first_pixel = plan.strip(first).image * p.height * p.width + plan.strip(first).x;
  const float* in = plan.reads_in_place ? p.input.x + first_pixel * p.channels_in : scratch;

  if (plan.shares_weights()) {
    multiply_planes(plan, sizes, plan.shared(shared), columns, rows, in, out);
  } else if (plan.has_few_tiles()) {
    multiply_few_tiles(p, sizes, columns, rows, in, panels, out);
  } else {
    for (Index column = 0; column < columns.count; column += kUnit) {
      const Columns unit = {columns.first + column, std::min(kUnit, columns.count - column)};
      const Packed part = {unit, plan.depth, panels};
      pack(p, unit, part);
      multiply_planes(plan, sizes, part, unit, rows, in, out + column);
    }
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
