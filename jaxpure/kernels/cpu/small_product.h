// Products of matrices that fit in cache, of any size and in either order of their entries.

// One of the steps is 1.
struct Matrix {
  const float* data;
  Index rows, columns, down, across;

  Matrix transposed() const { return {data, columns, rows, across, down}; }
  Matrix from_row(Index first, Index count) const { return {data + first * down, count, columns, down, across}; }
};

// Where a product goes. Its rows are `step` apart, and it may `add` to what is there.
struct Target {
  float* data;
  Index step;
  bool add = false;
};

// The 16x16 square of a matrix that starts at (top, left), with zeros past its edges.
void copy_square(const Matrix& m, Index top, Index left, float* to) {
  const float* from = m.data + top * m.down + left * m.across;
  const Index rows = std::min(kPanel, m.rows - top), columns = std::min(kPanel, m.columns - left);
  const auto copy = [from](Index lines, Index length, Index step, float* to) {
    for (Index i = 0; i < kPanel; ++i) {
      for (Index j = 0; j < kPanel; j += kLanes) {
        const bool inside = i < lines && j < length;
        store(to + i * kPanel + j, inside ? load(from + i * step + j, std::min(kLanes, length - j)) : Vector{});
      }
    }
  };
  if (m.across == 1) return copy(rows, columns, m.down, to);
  if (rows == kPanel && columns == kPanel) return transpose_square(from, m.across, to, kPanel);
  alignas(64) float edge[kPanel * kPanel];
  copy(columns, rows, m.across, edge);
  transpose_square(edge, kPanel, to, kPanel);
}

// The first `kHeight` rows of `a`, which are read in place, times a vector or two of a panel's columns.
template <int kHeight, int kVectors>
void multiply_in_place(const Matrix& a, const float* panel, Index columns, const Target& out) {
  Vector sums[kHeight][kVectors] = {};
  const Index down = a.down, across = a.across, second = kLanes < kPanel ? kLanes : padded(a.columns) * kPanel;
  const float* rows = a.data;
#pragma GCC unroll 2
  for (const float* end = panel + a.columns * kPanel; panel < end; panel += kPanel, rows += across) {
    Vector weights[kVectors];
    for (int v = 0; v < kVectors; ++v) weights[v] = load(panel + v * second);
#pragma GCC unroll 8
    for (int r = 0; r < kHeight; ++r) {
      const Vector value = splat(rows[r * down]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] += value * weights[v];
    }
  }
  const Target to = out;
#pragma GCC unroll 8
  for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      float* at = to.data + r * to.step + v * kLanes;
      const Index count = std::min(kLanes, columns - v * kLanes);
      store(at, to.add ? sums[r][v] + load(at, count) : sums[r][v], count);
    }
  }
}

template <int kVectors, int... kIndex>
constexpr auto in_place_by_height(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_in_place<kIndex + 1, kVectors>...};
}

struct Multiplier {
  float* panels;

  // a b, in so many columns. These may be more than b's, up to the end of its last panel, and are then zeros.
  void operator()(const Matrix& a, const Matrix& b, const Target& out, Index columns) const {
    constexpr auto heights = std::make_integer_sequence<int, kRows>();
    static constexpr std::array kByHeight = {in_place_by_height<1>(heights), in_place_by_height<2>(heights)};
    const Index depth = padded(a.columns);
    for (Index d = 0; d < depth; d += kPanel) {
      for (Index c = 0; c < b.columns; c += kPanel) copy_square(b, d, c, panels + c * depth + d * kPanel);
    }
    const Index groups = divide_up(a.rows, kRows), least = a.rows / groups, taller = a.rows % groups;
    for (Index c = 0; c < columns; c += 2 * kLanes) {
      const float* panel = panels + c / kPanel * kPanel * depth + c % kPanel;
      for (Index group = 0, top = 0; group < groups; ++group) {
        const Index height = least + (group < taller);
        const Target part = {out.data + top * out.step + c, out.step, out.add};
        kByHeight[columns - c > kLanes][height - 1](a.from_row(top, height), panel, columns - c, part);
        top += height;
      }
    }
  }
};
