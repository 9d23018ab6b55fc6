// Asking the operating system for large pages.

#pragma once

#include "sizes.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxpure {

// XLA maps a program's buffers anew at each call, and faulting them in by 4 KiB can take a fifth of a gradient's time.
// The advice changes no contents, so it may reach past the array to whole large pages, and it may fail.
inline void prefer_large_pages([[maybe_unused]] const float* array, [[maybe_unused]] Index floats) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  if (floats * sizeof(float) < kPage / 8) return;
  const auto start = reinterpret_cast<std::uintptr_t>(array), end = reinterpret_cast<std::uintptr_t>(array + floats);
  const std::uintptr_t first = start / kPage * kPage, last = (end + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxpure
