// Vectors of `kLanes` floats. Like all that tasks.h lists, this is compiled once for each width.

#define JAXPURE_INLINE inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

JAXPURE_INLINE Vector splat(float value) { return value - Vector{}; }

// The lanes past `count` are zero.
JAXPURE_INLINE Vector load(const float* from, Index count = kLanes) {
  Vector value = {};
  if (count == kLanes) {
    __builtin_memcpy(&value, from, sizeof value);
  } else {
    for (Index lane = 0; lane < count; ++lane) value[lane] = from[lane];
  }
  return value;
}

JAXPURE_INLINE void store(float* to, Vector value, Index count = kLanes) {
  if (count == kLanes) {
    __builtin_memcpy(to, &value, sizeof value);
  } else {
    for (Index lane = 0; lane < count; ++lane) to[lane] = value[lane];
  }
}

// Load and store for loops that step through all 36 planes at once, which are too many for the processor to foresee.
JAXPURE_INLINE Vector load_from_plane(const float* from) {
  __builtin_prefetch(from + 2 * kPanel);
  return load(from);
}

JAXPURE_INLINE void store_in_plane(float* to, Vector value) {
  __builtin_prefetch(to + 2 * kPanel, 1);
  store(to, value);
}

// exp(t) = 2^n exp(t - n ln 2), by seven Taylor terms: within 2e-7. It overflows to infinity, and stops at exp(-80).
JAXPURE_INLINE Vector exponential(Vector t) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves the biased exponent of 2^n in the lowest bits.
  t = t > splat(89) ? splat(89) : t;
  t = t < splat(-80) ? splat(-80) : t;
  const Vector rounded = t * 1.44269504f + kRounder;
  const Vector r = t - (rounded - kRounder) * 0.693147181f;
  const Vector tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  return (1 + r * (1 + r * (1.f / 2 + r * tail))) * (Vector)((Bits)rounded << 23);
}

// A NaN stays one: runs stop on it.
template <Activation kActivation>
JAXPURE_INLINE Vector activate(Vector x) {
  if (kActivation == Activation::kSilu) return x / (1 + exponential(-x));
  if (kActivation == Activation::kRelu) return x < Vector{} ? Vector{} : x;
  return x;
}

// `change` times the activation's derivative at x.
template <Activation kActivation>
JAXPURE_INLINE Vector slope(Vector x, Vector change) {
  if (kActivation == Activation::kSilu) {
    const Vector sigmoid = 1 / (1 + exponential(-x));
    return change * sigmoid * (1 + x * (1 - sigmoid));
  }
  if (kActivation == Activation::kRelu) return x > Vector{} ? change : Vector{};
  return change;
}

// The lanes of `a` and `b` in turn, from `kFirst` on.
template <int kFirst, int... kLane>
JAXPURE_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return Vector{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// Where a vector holds a whole row, four perfect shuffles transpose a square within the registers.
JAXPURE_INLINE void transpose_by_rows(const float* from, Index from_step, float* to, Index to_step) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vector rows[kPanel], shuffled[kPanel];
  for (int i = 0; i < kPanel; ++i) rows[i] = load(from + i * from_step);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < kPanel / 2; ++i) {
      shuffled[2 * i] = interleave<0>(rows[i], rows[i + kPanel / 2], lanes);
      shuffled[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kPanel / 2], lanes);
    }
    for (int i = 0; i < kPanel; ++i) rows[i] = shuffled[i];
  }
  for (int i = 0; i < kPanel; ++i) store(to + i * to_step, rows[i]);
}

JAXPURE_INLINE void transpose_by_quads(const float* from, Index from_step, float* to, Index to_step) {
  typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
  for (int i = 0; i < kPanel; i += 4) {
    for (int j = 0; j < kPanel; j += 4) {
      const auto in = [&](int row) { return *reinterpret_cast<const Quad*>(from + (i + row) * from_step + j); };
      const auto out = [&](int row, Quad q) { *reinterpret_cast<Quad*>(to + (j + row) * to_step + i) = q; };
      const Quad a = in(0), b = in(1), c = in(2), d = in(3);
      const Quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
      const Quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
      out(0, Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
      out(1, Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
      out(2, Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
      out(3, Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
    }
  }
}

// A 16x16 square, transposed. The rows on either side are so many floats apart.
JAXPURE_INLINE void transpose_square(const float* from, Index from_step, float* to, Index to_step) {
  if (kLanes == kPanel) return transpose_by_rows(from, from_step, to, to_step);
  transpose_by_quads(from, from_step, to, to_step);
}
