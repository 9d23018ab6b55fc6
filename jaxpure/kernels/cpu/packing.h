// From a layer's kernel to the panels that the matrix products read.

// G g, which is the polynomial g at the points of winograd.h. `from_points` divides by the Lagrange denominators.
// No sum has two products, so a compiler has one way to fuse it, and this gives the same bits wherever it is inlined.
JAXPURE_INLINE void weights_to_points(const Vector (&g)[3], Vector (&u)[6]) {
  const Vector even_a = g[0] + kA * kA * g[2], even_b = g[0] + kB * kB * g[2];
  u[0] = g[0];
  u[1] = even_a + kA * g[1], u[2] = even_a - kA * g[1];
  u[3] = even_b + kB * g[1], u[4] = even_b - kB * g[1];
  u[5] = g[2];
}

// Where the kernel's first tap keeps the weights from 16 input channels to 16 output channels, or to those that exist.
struct Square {
  Index start, step, rows, columns;

  Square(const Convolution& p, Index in, Index out) {
    const Index top = p.backward ? out : in, left = p.backward ? in : out;
    step = p.backward ? p.channels_in : p.channels_out;
    start = top * step + left;
    rows = std::min(kPanel, (p.backward ? p.channels_out : p.channels_in) - top);
    columns = std::min(kPanel, step - left);
  }
};

// Asks memory for a square's nine taps, a few rows at a time, between other work.
class Fetcher {
 public:
  Fetcher(const Convolution& p, const Square& square)
      : row_(p.kernel + square.start),
        rows_(square.rows),
        row_step_(square.step),
        tap_step_(p.channels_in * p.channels_out) {}

  JAXPURE_INLINE void fetch_some() {
    if (!rows_) return;
    for (Index tap = third_; tap < third_ + 3; ++tap) __builtin_prefetch(row_ + tap * tap_step_, 0, 2);
    if ((third_ += 3) == 9) third_ = 0, row_ += row_step_, --rows_;
  }

 private:
  const float* row_;
  Index rows_, row_step_, tap_step_, third_ = 0;
};

// Copy one tap's square with a row for each input channel, and zeros past the last channels.
JAXPURE_INLINE void read_square(const Convolution& p, const Square& square, Index tap, float* to) {
  const float* from = p.kernel + tap * p.channels_in * p.channels_out + square.start;
  Index step = square.step;
  alignas(64) float edge[kPanel * kPanel];
  if (square.rows < kPanel || square.columns < kPanel) {
    std::fill_n(edge, kPanel * kPanel, 0.f);
    for (Index row = 0; row < square.rows; ++row) std::copy_n(from + row * step, square.columns, edge + row * kPanel);
    from = edge, step = kPanel;
  }
  if (p.backward) return transpose_square(from, step, to, kPanel);
  for (Index row = 0; row < kPanel; ++row) {
    for (Index c = 0; c < kPanel; c += kLanes) store(to + row * kPanel + c, load(from + row * step + c));
  }
}

// G g Gᵀ for each weight of a square, or for 1x1 the square itself. Meanwhile a `later` square comes from memory.
void pack_square(const Convolution& p, const Square& square, const Square& later, float* to, Index plane) {
  const auto fetch = [&](Index tap, Index row) {
    __builtin_prefetch(p.kernel + tap * p.channels_in * p.channels_out + later.start + row * later.step, 0, 2);
  };
  if (!p.winograd) {
    for (Index row = 0; row < kPanel; ++row) fetch(0, row);
    return read_square(p, square, 0, to);
  }
  alignas(64) float taps[9][kPanel * kPanel];
  for (Index tap = 0; tap < 9; ++tap) read_square(p, square, tap, taps[tap]);
  for (Index row = 0; row < kPanel; ++row) {
    for (Index tap = 0; tap < 9; ++tap) fetch(tap, row);
    for (Index at = row * kPanel; at < (row + 1) * kPanel; at += kLanes) {
      Vector half[6][3], g[3], u[6];
      for (int j = 0; j < 3; ++j) {
        for (int i = 0; i < 3; ++i) g[i] = load(taps[3 * i + j] + at);
        weights_to_points(g, u);
        for (int i = 0; i < 6; ++i) half[i][j] = u[i];
      }
      for (int i = 0; i < 6; ++i) {
        weights_to_points(half[i], u);
        for (int j = 0; j < 6; ++j) store_in_plane(to + (6 * i + j) * plane + at, u[j]);
      }
    }
  }
}

// Fill a unit's columns of `packed`. Memory is asked for the squares two rows further on, or in the next unit.
void pack(const Convolution& p, Columns unit, const Packed& packed) {
  const Index depth = packed.depth;
  for (Index in = 0; in < depth; in += kPanel) {
    for (Index out = unit.first; out < unit.first + unit.count; out += kPanel) {
      const Index ahead = in + 2 * kPanel;
      const Square later(p, ahead % depth, out + ahead / depth * kUnit);
      pack_square(p, Square(p, in, out), later, packed.panel(out) + in * kPanel, packed.plane());
    }
  }
}
