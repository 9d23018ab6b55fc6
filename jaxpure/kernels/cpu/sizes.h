// Counting in panels of 16 floats: one cache line, and the widest vector.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>

namespace jaxpure {

using Index = std::int64_t;

constexpr Index kPanel = 16;

// An operation, its derivative along a change of its input, and that derivative's transpose.
enum class Pass : std::int32_t { kForward, kTangent, kBackward };

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index padded(Index floats) { return divide_up(floats, kPanel) * kPanel; }

// An odd number of panels. Rows that lie so far apart do not compete for the same cache sets.
constexpr Index odd(Index floats) { return padded(floats) | kPanel; }

}  // namespace jaxpure
