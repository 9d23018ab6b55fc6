// One task of a layer norm. A row is read from memory once, and its statistics are taken in cache.

template <Pass kPass>
void normalize_row(const LayerNorm& p, Index row) {
  const Index width = p.width;
  const float *x = p.x + row * width, *scale = p.scale, *bias = p.bias;
  float* out = p.output + row * width;

  // The row's first value is subtracted first, so that a constant row has a variance of exactly 0.
  const float first = x[0];
  Vector sums = {}, squares = {};
  along(width, [&](Index c, Index n) { sums += first_lanes(load(x + c, n) - first, n); });
  const float mean = total(sums) / width;
  along(width, [&](Index c, Index n) {
    const Vector centred = first_lanes(load(x + c, n) - first - mean, n);
    squares += centred * centred;
  });
  const float inverse = 1 / std::sqrt(total(squares) / width + p.epsilon);
  if (kPass == Pass::kForward) {
    return along(width, [&](Index c, Index n) {
      store(out + c, (load(x + c, n) - first - mean) * inverse * load(scale + c, n) + load(bias + c, n), n);
    });
  }

  // The Jacobian of standardising is symmetric. The scale comes after it in one pass, and before it in the other.
  const float* change = p.change + row * width;
  Vector changes = {}, products = {};
  along(width, [&](Index c, Index n) {
    const Vector given = load(change + c, n) * (kPass == Pass::kBackward ? load(scale + c, n) : splat(1));
    changes += given, products += given * (load(x + c, n) - first - mean);
  });
  const float level = total(changes) / width, tilt = total(products) / width * inverse * inverse;
  along(width, [&](Index c, Index n) {
    const Vector given = load(change + c, n) * (kPass == Pass::kBackward ? load(scale + c, n) : splat(1));
    const Vector found = (given - level - (load(x + c, n) - first - mean) * tilt) * inverse;
    store(out + c, found * (kPass == Pass::kTangent ? load(scale + c, n) : splat(1)), n);
  });
}

void normalize(const LayerNorm& p, Index task, float*) {
  const auto each = p.pass == Pass::kForward   ? normalize_row<Pass::kForward>
                    : p.pass == Pass::kTangent ? normalize_row<Pass::kTangent>
                                               : normalize_row<Pass::kBackward>;
  const Index first = task * LayerNorm::kBlock;
  for (Index row = first; row < std::min(p.rows, first + LayerNorm::kBlock); ++row) each(p, row);
}
