// Runs numbered tasks on a thread pool that other work shares.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <new>

#include "simd.h"

namespace shardwise {

struct Workers {
  Index threads;
  std::function<void(std::function<void()>)> schedule;

  // The caller takes tasks too, and waits only for tasks that another thread has begun. So this
  // ends even when every thread of the pool is itself a caller, as with many simulated devices.
  void Run(Index count, const std::function<void(Index)>& task) const {
    struct Progress {
      std::atomic<Index> next{0};
      std::atomic<bool> out_of_memory{false};
      Index finished = 0;
      std::mutex mutex;
      std::condition_variable all_finished;
    };
    // A thread that starts after Run has returned finds no task left, and touches only this.
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, count, &task] {
      for (Index i; (i = progress->next++) < count;) {
        try {
          task(i);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
        const std::lock_guard<std::mutex> lock(progress->mutex);
        if (++progress->finished == count) progress->all_finished.notify_one();
      }
    };
    for (Index i = 1; i < std::min(threads, count); ++i) schedule(work);
    work();
    std::unique_lock<std::mutex> lock(progress->mutex);
    progress->all_finished.wait(lock, [&] { return progress->finished == count; });
    if (progress->out_of_memory) throw std::bad_alloc();
  }
};

}  // namespace shardwise
