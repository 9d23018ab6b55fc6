// Winograd's products for a few tiles, as at a batch of 1, where writing packed weights would take longer than using
// them. The weights are transformed in registers. Each sum has the same terms in the same order as in product.h.

// The tiles whose sums for six planes fit in the registers.
constexpr Index kTiles = kLanes == 16 ? 4 : 2;

// A square of the kernel times 16 input channels of a few tiles, added to their sums.
struct FewTiles {
  const float* taps;  // [9, 16 in, 16 out]
  const float* in;    // [tiles, 36, 16]
  float* out;
  Index out_row, out_plane;
  bool continues;  // Whether `out` holds the sums along the depth so far.
};

// Row `kPoint` of the 6x6 planes, for a vector of output channels.
template <int kHeight, int kPoint>
JAXPURE_INLINE void multiply_six_planes(const FewTiles& at, Index column, Fetcher& fetcher) {
  Vector sums[kHeight][6];
  float* const out = at.out + 6 * kPoint * at.out_plane + column;
#pragma GCC unroll 24
  for (int n = 0; n < 6 * kHeight; ++n) {
    sums[n / 6][n % 6] = at.continues ? load(out + n / 6 * at.out_row + n % 6 * at.out_plane) : Vector{};
  }
  const float *taps = at.taps + column, *in = at.in + 6 * kPoint * kPanel;
#pragma GCC unroll 1
  for (int channel = 0; channel < kPanel; ++channel, taps += kPanel, ++in) {
    if (channel % 2) fetcher.fetch_some();
    Vector half[3], g[3], u[6];
    for (int j = 0; j < 3; ++j) {
      for (int i = 0; i < 3; ++i) g[i] = load(taps + (3 * i + j) * kPanel * kPanel);
      weights_to_points(g, u);
      half[j] = u[kPoint];
    }
    weights_to_points(half, u);
#pragma GCC unroll 24
    for (int n = 0; n < 6 * kHeight; ++n) {
      sums[n % kHeight][n / kHeight] += splat(in[(n % kHeight * 36 + n / kHeight) * kPanel]) * u[n / kHeight];
    }
  }
#pragma GCC unroll 24
  for (int n = 0; n < 6 * kHeight; ++n) store(out + n / 6 * at.out_row + n % 6 * at.out_plane, sums[n / 6][n % 6]);
}

template <int kHeight>
void multiply_tiles(const FewTiles at, Fetcher& given) {
  Fetcher fetcher = given;
  for (Index column = 0; column < kPanel; column += kLanes) {
    multiply_six_planes<kHeight, 0>(at, column, fetcher), multiply_six_planes<kHeight, 1>(at, column, fetcher);
    multiply_six_planes<kHeight, 2>(at, column, fetcher), multiply_six_planes<kHeight, 3>(at, column, fetcher);
    multiply_six_planes<kHeight, 4>(at, column, fetcher), multiply_six_planes<kHeight, 5>(at, column, fetcher);
  }
  given = fetcher;
}

// All planes of `tiles` rows of `in`, times some columns of the weights. The kernel is read in its order in memory.
void multiply_few_tiles(const Convolution& p, const Scratch& sizes, Columns columns, Index tiles, const float* in,
                        float* gathered, float* out) {
  const Index depths = divide_up(p.channels_in, kPanel), widths = columns.count / kPanel;
  for (Index row = 0; row < depths * tiles * 36; ++row) {
    const Index plane = row % 36, tile = row / 36 % tiles, depth = row / 36 / tiles;
    std::copy_n(in + plane * sizes.in_plane + tile * sizes.in_row + depth * kPanel, kPanel, gathered + row * kPanel);
  }
  const auto depth_of = [&](Index index) { return p.backward ? index % depths : index / widths; };
  const auto column_of = [&](Index index) { return (p.backward ? index / depths : index % widths) * kPanel; };
  const auto square_of = [&](Index index) {
    return Square(p, depth_of(index) * kPanel, columns.first + column_of(index));
  };
  alignas(64) float taps[9][kPanel * kPanel];
  for (Index index = 0; index < depths * widths; ++index) {
    for (Index tap = 0; tap < 9; ++tap) read_square(p, square_of(index), tap, taps[tap]);
    Fetcher fetcher(p, square_of(std::min(index + 2, depths * widths - 1)));
    for (Index tile = 0; tile < tiles;) {
      const FewTiles at = {taps[0],       gathered + (depth_of(index) * tiles + tile) * 36 * kPanel,
                           out + tile * sizes.out_row + column_of(index),
                           sizes.out_row, sizes.out_plane, depth_of(index) > 0};
      const bool whole = tiles - tile >= kTiles;
      (whole ? multiply_tiles<kTiles> : multiply_tiles<1>)(at, fetcher);
      tile += whole ? kTiles : 1;
    }
  }
}
