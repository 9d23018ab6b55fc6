// One task of SiLU's slope. Each operand is read once, and the sigmoid is computed once.

template <bool kSecondOrder>
void slope_of_block(const Slope p, Index image, Index first, Index width) {
  Vector to_shift[Slope::kBlock / kLanes] = {}, to_gain[Slope::kBlock / kLanes] = {};
  const Index affine = image * p.channels + first;
  for (Index pixel = image * p.pixels; pixel < (image + 1) * p.pixels; ++pixel) {
    along(width, [&](Index c, Index n) __attribute__((always_inline)) {
      const Index at = pixel * p.channels + first + c;
      const Vector x = load(p.x + at, n), gain = load(p.gain + affine + c, n), cotangent = load(p.cotangent + at, n);
      const Vector y = x * gain + load(p.shift + affine + c, n), sigmoid = 1 / (1 + exponential(-y));
      const Vector derivative = sigmoid * (1 + y * (1 - sigmoid)), to_y = cotangent * derivative;
      if (!kSecondOrder) {
        store(p.to_x + at, to_y * gain, n);
        to_shift[c / kLanes] += to_y, to_gain[c / kLanes] += to_y * x;
        return;
      }
      const Vector of_x = load(p.of_x + at, n), of_gain = load(p.of_gain + affine + c, n);
      const Vector of_to_y = of_x * gain + of_gain * x + load(p.of_shift + affine + c, n);
      const Vector curved = of_to_y * cotangent * sigmoid * (1 - sigmoid) * (2 + y * (1 - 2 * sigmoid));
      store(p.to_cotangent + at, of_to_y * derivative, n);
      store(p.to_x + at, curved * gain + to_y * of_gain, n);
      to_shift[c / kLanes] += curved, to_gain[c / kLanes] += curved * x + to_y * of_x;
    });
  }
  float* const sums = p.sums + 2 * image * p.channels + first;
  along(width, [&](Index c, Index n) {
    store(sums + c, to_shift[c / kLanes], n);
    store(sums + p.channels + c, to_gain[c / kLanes], n);
  });
}

void take_slope(const Slope& p, Index task, float*) {
  const Index first = task % p.blocks() * Slope::kBlock, width = std::min(Slope::kBlock, p.channels - first);
  (p.of_x ? slope_of_block<true> : slope_of_block<false>)(p, task / p.blocks(), first, width);
}
