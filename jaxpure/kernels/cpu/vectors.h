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

// `visit(start, count)` for each vector of a row.
template <typename Visit>
JAXPURE_INLINE void along(Index width, Visit visit) {
  Index c = 0;
  for (; c + kLanes <= width; c += kLanes) visit(c, kLanes);
  if (c < width) visit(c, width - c);
}

// The value in its first `count` lanes, and `rest` in the others.
JAXPURE_INLINE Vector first_lanes(Vector value, Index count, float rest = 0) {
  static constexpr float kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return count == kLanes ? value : load(kPlaces) < splat(count) ? value : splat(rest);
}

// Each lane's value in the lane whose number differs by the bit `kBit`.
template <int kBit, int... kLane>
JAXPURE_INLINE Vector exchange(Vector value, std::integer_sequence<int, kLane...>) {
  return Vector{value[kLane ^ kBit]...};
}

// The sum of the lanes, by halves.
template <int kBit = kLanes / 2>
JAXPURE_INLINE float total(Vector values) {
  values += exchange<kBit>(values, std::make_integer_sequence<int, kLanes>());
  if constexpr (kBit > 1) return total<kBit / 2>(values);
  return values[0];
}

template <int kBit = kLanes / 2>
JAXPURE_INLINE float largest(Vector values) {
  const Vector others = exchange<kBit>(values, std::make_integer_sequence<int, kLanes>());
  values = others > values ? others : values;
  if constexpr (kBit > 1) return largest<kBit / 2>(values);
  return values[0];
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

// The standard normal distribution at a distance |x| from its mean: the density, and the mass beyond. The mass is
// within 1e-7, by formula 26.2.17 of Abramowitz and Stegun. The distance stops where `exponential` would.
struct NormalTail {
  Vector distance, density, mass;
};

JAXPURE_INLINE NormalTail normal_tail(Vector x) {
  Vector distance = (Vector)((Bits)x & 0x7fffffff);
  distance = distance > splat(12.5f) ? splat(12.5f) : distance;
  const Vector density = 0.398942280f * exponential(-0.5f * distance * distance), t = 1 / (1 + 0.2316419f * distance);
  const Vector high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  return {distance, density, density * t * (0.319381530f + t * (-0.356563782f + t * high))};
}

// A NaN stays one: runs stop on it.
template <Activation kActivation>
JAXPURE_INLINE Vector activate(Vector x) {
  if (kActivation == Activation::kSilu) return x / (1 + exponential(-x));
  if (kActivation == Activation::kRelu) return x < Vector{} ? Vector{} : x;
  if (kActivation == Activation::kGelu) {
    const NormalTail tail = normal_tail(x);
    return (x < Vector{} ? Vector{} : x) - tail.distance * tail.mass;
  }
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
  if (kActivation == Activation::kGelu) {
    const NormalTail tail = normal_tail(x);
    const Vector on_the_left = tail.mass - tail.distance * tail.density;
    return change * (x < Vector{} ? on_the_left : 1 - on_the_left);
  }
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
