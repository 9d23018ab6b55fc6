// One task of attention: a few matrix products around a softmax, all within cache.

// softmax(row * scale + bias), in place. The row's padding becomes negligible.
void softmax(float* row, Index length, float scale, const float* bias) {
  Vector tops = splat(-INFINITY), sums = {};
  for (Index i = 0; i < length; i += kLanes) {
    const Index count = std::min(kLanes, length - i);
    Vector logits = load(row + i) * scale;
    if (bias) logits += load(bias + i, count);
    logits = first_lanes(logits, count, -INFINITY);
    store(row + i, logits);
    tops = logits > tops ? logits : tops;
  }
  const float top = largest(tops);
  const bool hidden = top == -INFINITY;  // Multiplying by 0 then keeps a NaN, which the maximum has passed over.
  for (Index i = 0; i < length; i += kLanes) {
    store(row + i, exponential(load(row + i) - (hidden ? 0 : top)));
    sums += load(row + i);
  }
  const float share = hidden ? 0 : 1 / total(sums);
  for (Index i = 0; i < length; i += kLanes) store(row + i, load(row + i) * share);
}

// A change times the Jacobian of that softmax, which is its own transpose. The change's padding is zero.
void softmax_slope(const float* weights, float* change, Index length, float scale) {
  Vector sums = {};
  for (Index i = 0; i < length; i += kLanes) sums += load(weights + i) * load(change + i);
  const float mean = total(sums);
  for (Index i = 0; i < length; i += kLanes) store(change + i, load(weights + i) * (load(change + i) - mean) * scale);
}

void attend(const Attention& p, Index task, float* scratch) {
  const Index image = task / p.parts() / p.heads, head = task / p.parts() % p.heads;
  const Index first = task % p.parts() * p.queries, queries = std::min(p.queries, p.positions - first);
  const Index step = p.heads * p.width, start = (image * p.positions * p.heads + head) * p.width;
  const Index row = odd(p.positions), keys = padded(p.positions);

  float *weights = scratch, *changes = weights + p.weights_size();
  const Multiplier product = {changes + p.weights_size()};
  const Matrix a = {weights, queries, p.positions, row, 1}, da = {changes, queries, p.positions, row, 1};
  const auto part = [&](const float* qkv, Index which) {
    return Matrix{qkv + p.start(image, head, which), p.positions, p.width, 3 * step, 1};
  };
  const Matrix q = part(p.qkv, 0).from_row(first, queries), k = part(p.qkv, 1), v = part(p.qkv, 2);

  product(q, k.transposed(), {weights, row}, keys);
  const Index bias_row = p.bias ? (image * p.heads + head) % p.biases * p.positions + first : 0;
  for (Index i = 0; i < queries; ++i) {
    softmax(weights + i * row, p.positions, p.scale, p.bias ? p.bias + (bias_row + i) * p.positions : nullptr);
  }
  if (p.pass == Pass::kForward) return product(a, v, {p.output + start + first * step, step}, p.width);

  const Matrix cotangent = {p.change + start, p.positions, p.width, step, 1};
  if (p.pass == Pass::kTangent) {
    product(part(p.change, 0).from_row(first, queries), k.transposed(), {changes, row}, keys);
    product(q, part(p.change, 1).transposed(), {changes, row, true}, keys);
  } else {
    product(cotangent, v.transposed(), {changes, row}, keys);
  }
  for (Index i = 0; i < queries; ++i) softmax_slope(weights + i * row, changes + i * row, p.positions, p.scale);
  if (p.pass == Pass::kTangent) {
    product(da, v, {p.output + start + first * step, step}, p.width);
    product(a, part(p.change, 2), {p.output + start + first * step, step, true}, p.width);
  } else {
    product(da, k, {p.output + p.start(image, head, 0), 3 * step}, p.width);
    product(da.transposed(), q, {p.output + p.start(image, head, 1), 3 * step}, p.width);
    product(a.transposed(), cotangent, {p.output + p.start(image, head, 2), 3 * step}, p.width);
  }
}
