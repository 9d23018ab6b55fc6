// Running tasks on XLA's own threads.

#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <new>

#include "sizes.h"
#include "xla/ffi/api/ffi.h"

namespace jaxpure {

namespace ffi = xla::ffi;

// Below a million multiplications each, waking another thread costs more than it saves.
inline Index threads_for(ffi::ThreadPool pool, Index multiplications) {
  return std::max<Index>(1, std::min<Index>(pool.num_threads(), multiplications >> 20));
}

// The calling thread's working memory, kept between calls and aligned to a cache line. Null if there is none.
inline float* scratch_for(Index floats) {
  thread_local std::unique_ptr<float[]> memory;
  thread_local Index size = 0;
  if (size < floats) {
    memory.reset();
    memory.reset(new (std::nothrow) float[floats + kPanel]);
    size = memory ? floats : 0;
  }
  return reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(memory.get()) + 63) & ~std::uintptr_t{63});
}

inline ffi::Error no_memory() { return {ffi::ErrorCode::kResourceExhausted, "Out of memory in jaxpure's CPU kernel"}; }

inline ffi::Future failure(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(error);
  return future;
}

struct Job {
  Index tasks, scratch_size;
  std::function<void(Index task, float* scratch)> run;
  std::function<void()> finish;
};

// Threads take tasks until none is left, and whichever finishes the last tells XLA. None waits for another.
inline ffi::Future start(Job job, ffi::ThreadPool pool, Index threads) {
  struct Progress {
    Job job;
    ffi::Promise promise;
    std::atomic<Index> started{0}, finished{0};
    std::atomic<bool> out_of_memory{false};

    void work() {
      for (Index task; (task = started++) < job.tasks;) {
        if (float* scratch = scratch_for(job.scratch_size)) {
          job.run(task, scratch);
        } else {
          out_of_memory = true;
        }
        if (++finished < job.tasks) continue;
        if (out_of_memory) return promise.SetError(no_memory());
        job.finish();
        promise.SetAvailable();
      }
    }
  };
  const auto progress = std::make_shared<Progress>();
  progress->job = std::move(job);
  ffi::Future future(progress->promise);
  for (Index helper = 1; helper < std::min(threads, progress->job.tasks); ++helper) {
    pool.Schedule([progress] { progress->work(); });
  }
  progress->work();
  return future;
}

}  // namespace jaxpure
