// Running tasks on XLA's own threads.

#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "sizes.h"
#include "xla/ffi/api/ffi.h"

namespace jaxpure {

namespace ffi = xla::ffi;

// Below a million multiplications each, waking another thread costs more than it saves.
inline Index threads_for(ffi::ThreadPool pool, Index multiplications) {
  return std::max<Index>(1, std::min<Index>(pool.num_threads(), multiplications >> 20));
}

// Working memory that grows on demand. Keeping it between calls saves the operating system's mapping it anew.
class Memory {
 public:
  // Room for so many floats, aligned to a cache line. Null if there is none.
  float* reserve(Index floats) {
    if (!memory_ || size_ < floats) {
      memory_.reset();
      memory_.reset(new (std::nothrow) float[floats + kPanel]);
      size_ = floats;
    }
    return reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(memory_.get()) + 63) & ~std::uintptr_t{63});
  }

 private:
  std::unique_ptr<float[]> memory_;
  Index size_ = 0;
};

// Memory for all threads of a call. When they have let go of it, it serves a later call.
inline std::shared_ptr<Memory> borrow_memory() {
  struct Spares {
    std::mutex mutex;
    std::vector<Memory*> list;
  };
  static Spares* const spares = new Spares;  // Never destroyed, since XLA's threads outlive the statics.
  const std::lock_guard lock(spares->mutex);
  if (spares->list.empty()) spares->list.push_back(new Memory);
  Memory* const memory = spares->list.back();
  spares->list.pop_back();
  return {memory, [](Memory* returned) {
            const std::lock_guard lock(spares->mutex);
            spares->list.push_back(returned);
          }};
}

inline ffi::Error no_memory() { return {ffi::ErrorCode::kResourceExhausted, "Out of memory in jaxpure's CPU kernel"}; }

inline ffi::Future failure(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(error);
  return future;
}

// All `preparations` are done before any of the `tasks` starts.
struct Job {
  Index tasks, scratch_size;
  std::function<void(Index task, float* scratch)> run;
  std::function<void()> finish;
  Index preparations = 0;
  std::function<void(Index preparation)> prepare = nullptr;
};

// Threads take preparations and then tasks until none is left, and whichever finishes the last tells XLA. A thread
// waits only for preparations that another is working on. Letting it go and waking it again leaves a core idle.
inline ffi::Future start(Job job, ffi::ThreadPool pool, Index threads) {
  struct Progress {
    Job job;
    ffi::Promise promise;
    std::atomic<Index> preparing{0}, prepared{0}, started{0}, finished{0};
    std::atomic<bool> out_of_memory{false};

    void work() {
      thread_local Memory memory;
      for (Index preparation; (preparation = preparing++) < job.preparations; ++prepared) job.prepare(preparation);
      while (prepared < job.preparations) std::this_thread::yield();
      for (Index task; (task = started++) < job.tasks;) {
        if (float* scratch = memory.reserve(job.scratch_size)) {
          job.run(task, scratch);
        } else {
          out_of_memory = true;
        }
        if (++finished < job.tasks) continue;
        if (out_of_memory) return promise.SetError(no_memory());
        std::exchange(job.finish, nullptr)();  // What it holds is free before XLA makes its next call.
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
