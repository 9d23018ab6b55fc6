// Running tasks on XLA's own threads.

#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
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

struct Job {
  Index tasks, threads, scratch_size;
  std::function<void(Index task, float* scratch)> run;
};

// One call's jobs, which run one after the other. Threads take a job's tasks until none is left. Whichever finishes
// the last task starts the next job, or tells XLA. None waits for another.
class Progress : public std::enable_shared_from_this<Progress> {
 public:
  Progress(std::vector<Job> jobs, ffi::ThreadPool pool) : jobs_(std::move(jobs)), counts_(jobs_.size()), pool_(pool) {}

  ffi::Future start() {
    ffi::Future future(promise_);
    begin(0);
    return future;
  }

 private:
  struct Counts {
    std::atomic<Index> started{0}, finished{0};
  };

  void begin(std::size_t index) {
    if (out_of_memory_ || index == jobs_.size()) {
      jobs_.clear();  // What they hold is free before XLA makes its next call.
      return out_of_memory_ ? promise_.SetError(no_memory()) : promise_.SetAvailable();
    }
    const Index tasks = jobs_[index].tasks, threads = std::min(jobs_[index].threads, tasks);
    for (Index helper = 1; helper < threads; ++helper) {
      pool_.Schedule([self = shared_from_this(), index, tasks] { self->work(index, tasks); });
    }
    work(index, tasks);
  }

  void work(std::size_t index, Index tasks) {
    thread_local Memory memory;
    for (Index task; (task = counts_[index].started++) < tasks;) {
      if (float* scratch = memory.reserve(jobs_[index].scratch_size)) {
        jobs_[index].run(task, scratch);
      } else {
        out_of_memory_ = true;
      }
      if (++counts_[index].finished == tasks) begin(index + 1);
    }
  }

  std::vector<Job> jobs_;
  std::vector<Counts> counts_;
  ffi::ThreadPool pool_;
  ffi::Promise promise_;
  std::atomic<bool> out_of_memory_{false};
};

inline ffi::Future start(std::vector<Job> jobs, ffi::ThreadPool pool) {
  return std::make_shared<Progress>(std::move(jobs), pool)->start();
}

}  // namespace jaxpure
