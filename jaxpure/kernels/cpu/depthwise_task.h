// One task of a depthwise convolution: copy a band with its zeros into cache, and slide the kernel over it.

// One pixel's or tap's `channels` into their panels. Null stands for zeros.
JAXPURE_INLINE void into_panels(const float* from, Index channels, float* to, Index panel_size) {
  for (Index c = 0; c < channels; c += kLanes) {
    const Vector value = from ? load(from + c, std::min(kLanes, channels - c)) : Vector{};
    store(to + c / kPanel * panel_size + c % kPanel, value);
  }
}

// A vector of channels at `kPixels` pixels of a row. The first of them reads from `corner` on.
JAXPURE_INLINE void slide(const Depthwise& p, const float* taps, const float* corner, Index line,
                          Vector (&sums)[Depthwise::kPixels]) {
  const Index step = p.across.stride * kPanel;
  for (Index i = 0; i < p.down.taps; ++i, corner += p.down.dilation * line) {
    const float* pixels = corner;
    for (Index j = 0; j < p.across.taps; ++j, taps += kPanel, pixels += p.across.dilation * kPanel) {
      const Vector weight = load(taps);
#pragma GCC unroll 8
      for (int pixel = 0; pixel < Depthwise::kPixels; ++pixel) sums[pixel] += weight * load(pixels + pixel * step);
    }
  }
}

void convolve_depthwise(const Depthwise& given, Index task, float* scratch) {
  const Depthwise p = given;  // A copy, so that the compiler knows that no store changes the problem.
  const Index image = task / p.groups() / p.bands(), top = task / p.groups() % p.bands() * Depthwise::kBand;
  const Index first = task % p.groups() * Depthwise::kGroup, channels = std::min(Depthwise::kGroup, p.channels - first);
  const Index rows = std::min(Depthwise::kBand, p.down.out_size - top);
  const Index columns = p.columns(), line = columns * kPanel, panel_size = p.panel_size();

  float* to = scratch;
  for (Index tap = 0; tap < p.taps(); ++tap, to += kPanel) {
    into_panels(p.kernel + tap * p.channels + first, channels, to, panel_size);
  }
  for (Index row = 0; row < p.down.reach(rows); ++row) {
    const Index y = p.down.pixel_at(top * p.down.stride + row);
    for (Index column = 0; column < columns; ++column, to += kPanel) {
      const Index x = p.across.pixel_at(column), pixel = (image * p.down.size + y) * p.across.size + x;
      into_panels(y < 0 || x < 0 ? nullptr : p.x + pixel * p.channels + first, channels, to, panel_size);
    }
  }

  for (Index row = 0; row < rows; ++row) {
    for (Index left = 0; left < p.across.out_size; left += Depthwise::kPixels) {
      const Index corner = p.taps() * kPanel + row * p.down.stride * line + left * p.across.stride * kPanel;
      float* out = p.output + ((image * p.down.out_size + top + row) * p.across.out_size + left) * p.channels + first;
      for (Index c = 0; c < channels; c += kLanes) {
        const Index count = std::min(kLanes, channels - c);
        const float* panel = scratch + c / kPanel * panel_size + c % kPanel;
        Vector sums[Depthwise::kPixels] = {};
        slide(p, panel, panel + corner, line, sums);
        const Vector bias = p.bias ? load(p.bias + first + c, count) : Vector{};
#pragma GCC unroll 8
        for (int pixel = 0; pixel < Depthwise::kPixels; ++pixel) {
          if (left + pixel < p.across.out_size) store(out + pixel * p.channels + c, sums[pixel] + bias, count);
        }
      }
    }
  }
}
