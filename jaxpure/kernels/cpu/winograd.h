// The tile transforms of Winograd's F(4x4, 3x3), at the points 0, ±a, ±b and infinity of ../winograd.py.
//
// The backward pass needs the mirrored kernel. It mirrors each tile going in and coming out instead, by negative
// steps, so that one set of weights serves both directions.

constexpr float kA = 5.f / 8, kB = 3.f / 2;

// Bᵀ d.
JAXPURE_INLINE void to_points(const Vector (&d)[6], Vector (&v)[6]) {
  const Vector even_a = d[4] - kB * kB * d[2], odd_a = d[3] - kB * kB * d[1];
  const Vector even_b = d[4] - kA * kA * d[2], odd_b = d[3] - kA * kA * d[1];
  v[0] = d[4] - (kA * kA + kB * kB) * d[2] + kA * kA * kB * kB * d[0];
  v[1] = even_a + kA * odd_a, v[2] = even_a - kA * odd_a;
  v[3] = even_b + kB * odd_b, v[4] = even_b - kB * odd_b;
  v[5] = d[5] - (kA * kA + kB * kB) * d[3] + kA * kA * kB * kB * d[1];
}

// Aᵀ m, with each point over its Lagrange denominator. That leaves Bᵀ and G exact in binary.
JAXPURE_INLINE void from_points(const Vector (&m)[6], Vector (&y)[4]) {
  const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  constexpr double a2 = kA * kA, b2 = kB * kB, over_a = 0.5 / (a2 * (a2 - b2)), over_b = 0.5 / (b2 * (b2 - a2));
  y[0] = float(1 / (a2 * b2)) * m[0] + float(over_a) * even_a + float(over_b) * even_b;
  y[1] = float(over_a * kA) * odd_a + float(over_b * kB) * odd_b;
  y[2] = float(over_a * a2) * even_a + float(over_b * b2) * even_b;
  y[3] = m[5] + float(over_a * a2 * kA) * odd_a + float(over_b * b2 * kB) * odd_b;
}

// The six lines of pixels under a strip, with the zeros around the image.
using Lines = std::array<float*, 6>;

// The 6x6 patch that starts `corner` into the lines, into its row of the 36 planes. Its pixels are `across` apart.
void transform_tile(const Lines lines, Index corner, Index across, Index channels, float* row, Index plane) {
  for (Index c = 0; c < channels; c += kLanes) {
    Vector half[6][6], d[6], v[6];
    for (int j = 0; j < 6; ++j) {
      for (int i = 0; i < 6; ++i) d[i] = load(lines[i] + corner + j * across + c);
      to_points(d, v);
      for (int i = 0; i < 6; ++i) half[i][j] = v[i];
    }
    for (int i = 0; i < 6; ++i) {
      to_points(half[i], v);
      for (int j = 0; j < 6; ++j) store_in_plane(row + (6 * i + j) * plane + c, v[j]);
    }
  }
}

// A row of the 36 planes into its 4x4 tile.
void restore_tile(const float* row, Index plane, Index channels, float* tile, Index down, Index across) {
  for (Index c = 0; c < channels; c += kLanes) {
    Vector half[4][6], m[6], y[4];
    for (int j = 0; j < 6; ++j) {
      for (int i = 0; i < 6; ++i) m[i] = load_from_plane(row + (6 * i + j) * plane + c);
      from_points(m, y);
      for (int i = 0; i < 4; ++i) half[i][j] = y[i];
    }
    for (int i = 0; i < 4; ++i) {
      from_points(half[i], y);
      for (int j = 0; j < 4; ++j) store(tile + i * down + j * across + c, y[j]);
    }
  }
}

// Read a strip's lines and transform them into `rows`. If they hold the strip above, two of them serve again.
void read_tiles(const Convolution& p, const Scratch& sizes, const Strip& strip, bool follows, Lines& lines,
                float* rows) {
  const Index across = sizes.in_row, columns = 4 * strip.rows + 2;
  const Index left = strip.x - 1, first = std::max<Index>(left, 0), last = std::min(left + columns, p.width);
  if (follows) std::swap(lines[0], lines[4]), std::swap(lines[1], lines[5]);
  for (Index i = follows ? 2 : 0; i < 6; ++i) {
    float* line = lines[i];
    const Index y = strip.y - 1 + i, inside = y >= 0 && y < p.height ? last - first : 0;
    std::fill(line, line + (first - left) * across, 0.f);
    read_pixels(p, strip.image, y * p.width + first, inside, line + (first - left) * across, across);
    std::fill(line + (first - left + inside) * across, line + columns * across, 0.f);
  }
  const Lines ordered = p.backward ? Lines{lines[5], lines[4], lines[3], lines[2], lines[1], lines[0]} : lines;
  for (Index tile = 0; tile < strip.rows; ++tile) {
    transform_tile(ordered, (4 * tile + (p.backward ? 5 : 0)) * across, p.backward ? -across : across,
                   padded(p.channels_in), rows + tile * sizes.in_row, sizes.in_plane);
  }
}

// Transform a strip's `rows` back, and write those of its pixels that lie in the image.
void write_tiles(const Convolution& p, const Scratch& sizes, const Strip& strip, const Slice& slice,
                 const float* rows, float* pixels) {
  const Index across = sizes.out_row, down = odd(4 * strip.rows * across), sign = p.backward ? -1 : 1;
  float* corner = pixels + (p.backward ? 3 * (down + across) : 0);
  for (Index tile = 0; tile < strip.rows; ++tile) {
    restore_tile(rows + tile * sizes.out_row, sizes.out_plane, slice.channels, corner + 4 * tile * across, sign * down,
                 sign * across);
  }
  const Index columns = std::min(4 * strip.rows, p.width - strip.x);
  for (Index y = strip.y; y < std::min(strip.y + 4, p.height); ++y) {
    write_pixels(p, slice, strip.image, y * p.width + strip.x, columns, pixels + (y - strip.y) * down, across);
  }
}
