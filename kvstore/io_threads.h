#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "common/clock.h"

namespace sfi {

// A thread pool for blocking I/O. Tasks start in order, and the destructor waits for all of them.
class IoThreads {
 public:
  explicit IoThreads(int count);

  template <typename Task>
  auto run(Task task) {
    std::packaged_task<decltype(task())()> packaged(std::move(task));
    auto result = packaged.get_future();
    add(std::packaged_task<void()>(std::move(packaged)));
    return result;
  }

  // Time during which any task was running, since the last call.
  double take_busy_seconds();

 private:
  void add(std::packaged_task<void()> task);
  void work(const std::stop_token& stop);
  void change_num_busy(int change);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::packaged_task<void()>> tasks_;
  int num_busy_ = 0;
  Clock::time_point changed_at_;
  double busy_seconds_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they end before the rest is destroyed
};

template <typename T>
bool is_ready(const std::future<T>& result) {
  return result.wait_for(Seconds(0)) == std::future_status::ready;
}

}  // namespace sfi
