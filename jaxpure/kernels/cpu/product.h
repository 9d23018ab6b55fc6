// Matrix products: plain rows times panels, which are [padded depth, 16 columns] each. A sum runs along the depth.

// With two vectors a row, 12 sums and their operands fill 15 of AVX2's 16 registers. AVX-512 has room for more.
constexpr int kRows = kLanes == 16 ? 8 : 6;
// The columns of one panel, or of two where a pair of vectors is that wide.
constexpr Index kWide = std::max<Index>(kPanel, 2 * kLanes);
// Wider panels and fewer groups of rows leave each group more to fetch ahead.
constexpr int kLinesAhead = kLanes == 16 ? 8 : 2;

// A few rows times a vector or two of columns.
struct Product {
  const float* rows;
  Index row_step, depth;
  const float* columns;
  float* out;
  Index out_step;
  // Meanwhile it fetches a share of the next panels from memory: `kLinesAhead` cache lines a square.
  const float* ahead;
  Index rows_ahead = 0;  // If not 0, it also fetches the rows that lie so far ahead.
};

template <int kHeight, int kVectors>
void multiply(const Product& at) {
  Vector sums[kHeight][kVectors] = {};
  const float *rows = at.rows, *columns = at.columns, *ahead = at.ahead;
  const Index row_step = at.row_step, second = kLanes < kPanel ? kLanes : at.depth * kPanel;
  for (const float* end = rows + at.depth; rows < end; rows += kPanel, columns += kPanel * kPanel) {
    for (int line = 0; line < kLinesAhead; ++line) __builtin_prefetch(ahead + line * kPanel, 0, 2);
    ahead += kLinesAhead * kPanel;
    for (int r = 0; at.rows_ahead && r < kHeight; ++r) __builtin_prefetch(rows + at.rows_ahead + r * row_step, 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < kPanel; ++step) {
      Vector weights[kVectors];
      for (int v = 0; v < kVectors; ++v) weights[v] = load(columns + step * kPanel + v * second);
#pragma GCC unroll 8
      for (int r = 0; r < kHeight; ++r) {
        const Vector value = splat(rows[r * row_step + step]);
        for (int v = 0; v < kVectors; ++v) sums[r][v] += value * weights[v];
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kHeight; ++r) {
    for (int v = 0; v < kVectors; ++v) store(at.out + r * at.out_step + v * kLanes, sums[r][v]);
  }
}

template <int kVectors, int... kIndex>
constexpr std::array<void (*)(const Product&), kRows> by_height(std::integer_sequence<int, kIndex...>) {
  return {multiply<kIndex + 1, kVectors>...};
}

// All rows, in groups of nearly equal height: a last one of a row or two would wait on its own sums.
template <int kVectors>
void multiply_rows(Product at, Index rows, Index share) {
  static constexpr auto kByHeight = by_height<kVectors>(std::make_integer_sequence<int, kRows>());
  const Index groups = divide_up(rows, kRows), least = rows / groups, taller = rows % groups;
  for (Index group = 0; group < groups; ++group) {
    const Index height = least + (group < taller);
    kByHeight[height - 1](at);
    at.rows += height * at.row_step, at.out += height * at.out_step;
    if (group + 1 < kWide / kLinesAhead) at.ahead += share;
  }
}

// `columns` is at most `kWide`.
void multiply_panels(Product at, Index rows, Index columns, Index share) {
  for (Index c = 0; c < columns; c += 2 * kLanes, at.columns += 2 * kLanes, at.out += 2 * kLanes) {
    (columns > kLanes ? multiply_rows<2> : multiply_rows<1>)(at, rows, share);
  }
}
