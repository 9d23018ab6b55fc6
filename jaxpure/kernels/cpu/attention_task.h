// One task of attention: a few matrix products around a softmax, all within cache.

// One of the steps is 1.
struct Matrix {
  const float* data;
  Index rows, columns, down, across;

  Matrix transposed() const { return {data, columns, rows, across, down}; }
  Matrix from_row(Index first, Index count) const { return {data + first * down, count, columns, down, across}; }
};

// The 16x16 square of a matrix that starts at (top, left), with zeros past its edges.
void copy_square(const Matrix& m, Index top, Index left, float* to, Index step) {
  const float* from = m.data + top * m.down + left * m.across;
  const Index rows = std::min(kPanel, m.rows - top), columns = std::min(kPanel, m.columns - left);
  const bool whole = rows == kPanel && columns == kPanel;
  if (whole && m.across != 1) return transpose_square(from, m.across, to, step);
  for (Index i = 0; i < kPanel; ++i, to += step) {
    if (whole) {
      for (Index j = 0; j < kPanel; j += kLanes) store(to + j, load(from + i * m.down + j));
    } else {
      for (Index j = 0; j < kPanel; ++j) to[j] = i < rows && j < columns ? from[i * m.down + j * m.across] : 0;
    }
  }
}

struct Multiplier {
  float *panels, *block, *results;

  // out = a b, or out += a b. The rows of `out` are `step` apart.
  void operator()(const Matrix& a, const Matrix& b, float* out, Index step, bool add = false) const {
    const Index depth = padded(a.columns), width = padded(b.columns);
    for (Index d = 0; d < depth; d += kPanel) {
      for (Index c = 0; c < width; c += kPanel) copy_square(b, d, c, panels + c * depth + d * kPanel, kPanel);
    }
    for (Index top = 0; top < a.rows; top += Attention::kBlock) {
      const Index rows = std::min(Attention::kBlock, a.rows - top);
      for (Index r = 0; r < rows; r += kPanel) {
        for (Index d = 0; d < depth; d += kPanel) copy_square(a, top + r, d, block + r * odd(depth) + d, odd(depth));
      }
      for (Index c = 0; c < width; c += kWide) {
        const Product at = {block, odd(depth), depth, panels + c * depth, results + c, odd(width), block, 0};
        multiply_panels(at, rows, std::min(kWide, width - c), 0);
      }
      for (Index r = 0; r < rows; ++r, out += step) {
        for (Index c = 0; c < b.columns; ++c) out[c] = results[r * odd(width) + c] + (add ? out[c] : 0);
      }
    }
  }
};

float total(Vector values) {
  float sum = 0;
  for (Index lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// softmax(row * scale), in place. Both functions use the row's padding.
void softmax(float* row, Index length, float scale) {
  std::fill(row + length, row + padded(length), -INFINITY);
  Vector tops = splat(-INFINITY), sums = {};
  for (Index i = 0; i < length; i += kLanes) tops = load(row + i) > tops ? load(row + i) : tops;
  float top = tops[0];
  for (Index lane = 1; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (Index i = 0; i < length; i += kLanes) {
    store(row + i, exponential((load(row + i) - top) * scale));
    sums += load(row + i);
  }
  const float share = 1 / total(sums);
  for (Index i = 0; i < length; i += kLanes) store(row + i, load(row + i) * share);
}

// A change times the Jacobian of that softmax, which is its own transpose.
void softmax_slope(const float* weights, float* change, Index length, float scale) {
  std::fill(change + length, change + padded(length), 0.f);
  Vector sums = {};
  for (Index i = 0; i < length; i += kLanes) sums += load(weights + i) * load(change + i);
  const float mean = total(sums);
  for (Index i = 0; i < length; i += kLanes) store(change + i, load(weights + i) * (load(change + i) - mean) * scale);
}

void attend(const Attention& p, Index task, float* scratch) {
  const Index image = task / p.parts() / p.heads, head = task / p.parts() % p.heads;
  const Index first = task % p.parts() * p.queries, queries = std::min(p.queries, p.positions - first);
  const Index step = p.heads * p.width, start = (image * p.positions * p.heads + head) * p.width;
  const Index row = odd(p.positions);
  const float scale = 1 / std::sqrt(float(p.width));

  float *weights = scratch, *changes = weights + p.weights_size(), *panels = changes + p.weights_size();
  const Multiplier product = {panels, panels + p.panels_size(), panels + p.panels_size() + p.block_size()};
  const Matrix a = {weights, queries, p.positions, row, 1}, da = {changes, queries, p.positions, row, 1};
  const auto part = [&](const float* qkv, Index which) {
    return Matrix{qkv + 3 * start + which * p.width, p.positions, p.width, 3 * step, 1};
  };
  const Matrix q = part(p.qkv, 0).from_row(first, queries), k = part(p.qkv, 1), v = part(p.qkv, 2);

  product(q, k.transposed(), weights, row);
  for (Index i = 0; i < queries; ++i) softmax(weights + i * row, p.positions, scale);
  if (p.pass == Pass::kForward) return product(a, v, p.output + start + first * step, step);

  const Matrix cotangent = {p.change + start, p.positions, p.width, step, 1};
  if (p.pass == Pass::kTangent) {
    product(part(p.change, 0).from_row(first, queries), k.transposed(), changes, row);
    product(q, part(p.change, 1).transposed(), changes, row, true);
  } else {
    product(cotangent, v.transposed(), changes, row);
  }
  for (Index i = 0; i < queries; ++i) softmax_slope(weights + i * row, changes + i * row, p.positions, scale);
  if (p.pass == Pass::kTangent) {
    product(da, v, p.output + start + first * step, step);
    product(a, part(p.change, 2), p.output + start + first * step, step, true);
  } else {
    product(da, k, p.output + 3 * start, 3 * step);
    product(da.transposed(), q, p.output + 3 * start + p.width, 3 * step);
    product(a.transposed(), cotangent, p.output + 3 * start + 2 * p.width, 3 * step);
  }
}
