// The tasks, compiled for each vector width, and the choice among them at run time.

#include "widths.h"

#define JAXPURE_PRAGMA(text) _Pragma(#text)
#if !defined(__x86_64__) || defined(JAXPURE_ANY_PROCESSOR)  // Wide vectors are then made of narrow ones, for tests.
#define JAXPURE_BEGIN(features)
#define JAXPURE_END
#elif defined(__clang__)
#define JAXPURE_BEGIN(features) \
  JAXPURE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JAXPURE_END JAXPURE_PRAGMA(clang attribute pop)
#else
#define JAXPURE_BEGIN(features) JAXPURE_PRAGMA(GCC push_options) JAXPURE_PRAGMA(GCC target(features))
#define JAXPURE_END JAXPURE_PRAGMA(GCC pop_options)
#endif

namespace jaxpure {
namespace {

namespace four {  // SSE2 and NEON, which every 64-bit processor has.
constexpr Index kLanes = 4;
#include "tasks.h"
}  // namespace four

JAXPURE_BEGIN("avx2,fma")
namespace eight {
constexpr Index kLanes = 8;
#include "tasks.h"
}  // namespace eight
JAXPURE_END

JAXPURE_BEGIN("avx512f,avx2,fma")
namespace sixteen {
constexpr Index kLanes = 16;
#include "tasks.h"
}  // namespace sixteen
JAXPURE_END

}  // namespace

int widest_lanes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

Tasks tasks_for(int lanes) { return lanes == 16 ? sixteen::kTasks : lanes == 8 ? eight::kTasks : four::kTasks; }

}  // namespace jaxpure
