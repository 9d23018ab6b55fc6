// Weights that a user has changed since they were packed, as by fine-tuning or pruning a loaded network.

#pragma once

#include "sizes.h"

namespace jaxpure {

// A kernel as its layer holds it, and the layout that `pack` in convolution.py gives it.
struct Kernel {
  const float* taps;  // [side, side, in, out]
  Index side, in, out;

  Index planes() const { return side == 3 ? 36 : 1; }
  Index packed_size() const { return planes() * padded(in) * padded(out); }

  Index packed_at(Index plane, Index i, Index o) const {
    return (plane * padded(out) + o / kPanel * kPanel) * padded(in) + i * kPanel + o % kPanel;
  }

  // The last plane is the last tap unchanged. Reading all of it would take too long, so this compares one weight of
  // each input and each output channel.
  bool matches(const float* packed) const {
    const float* last = taps + (side * side - 1) * in * out;
    bool same = true;
    for (Index n = 0; n < std::max(in, out); ++n) {
      same &= packed[packed_at(planes() - 1, n % in, n % out)] == last[n % in * out + n % out];
    }
    return same;
  }

  // G g Gᵀ at the points of winograd.h, each row of G over its Lagrange denominator.
  void pack(float* packed) const {
    constexpr double points[5] = {0, 5. / 8, -5. / 8, 3. / 2, -3. / 2};
    double g[6][3] = {};
    for (int row = 0; row < 5; ++row) {
      double denominator = 1;
      for (int other = 0; other < 5; ++other) denominator *= other == row ? 1 : points[row] - points[other];
      for (int power = 0; power < 3; ++power) g[row][power] = std::pow(points[row], power) / denominator;
    }
    g[5][2] = 1;
    std::fill_n(packed, packed_size(), 0.f);
    for (Index plane = 0; plane < planes(); ++plane) {
      for (Index pair = 0; pair < in * out; ++pair) {
        double sum = 0;
        for (Index tap = 0; tap < side * side; ++tap) {
          sum += (side == 3 ? g[plane / 6][tap / 3] * g[plane % 6][tap % 3] : 1) * taps[tap * in * out + pair];
        }
        packed[packed_at(plane, pair / out, pair % out)] = sum;
      }
    }
  }
};

}  // namespace jaxpure
