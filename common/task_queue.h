#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "common/sha256.h"

namespace sfi {

// Runs tasks on one thread, and finishes them all before it is destroyed. Each owner's tasks run in
// order, and the owners take turns. A task must not throw. It is thread-safe.
class TaskQueue {
 public:
  void post(const Digest& owner, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.emplace(owner, std::move(task));
    posted_.notify_one();
  }

  size_t num_waiting(const Digest& owner) const {
    const std::lock_guard lock(mutex_);
    return tasks_.count(owner);
  }

 private:
  void run(const std::stop_token& stop) {
    for (Digest last{};;) {
      std::unique_lock lock(mutex_);
      if (!posted_.wait(lock, stop, [&] { return !tasks_.empty(); })) return;
      const auto next = tasks_.upper_bound(last);
      const auto taken = tasks_.extract(next == tasks_.end() ? tasks_.begin() : next);
      lock.unlock();
      last = taken.key();
      taken.mapped()();
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable_any posted_;
  std::multimap<Digest, std::function<void()>> tasks_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace sfi
