#include "kvstore/io_threads.h"

#include <utility>

namespace sfi {

IoThreads::IoThreads(int count) {
  threads_.reserve(count);
  for (int i = 0; i < count; ++i)
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void IoThreads::add(std::packaged_task<void()> task) {
  std::unique_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  lock.unlock();
  changed_.notify_one();
}

// After a request to stop, it goes on until no task is left.
void IoThreads::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    change_num_busy(1);
    lock.unlock();
    task();
    lock.lock();
    change_num_busy(-1);
  }
}

void IoThreads::change_num_busy(int change) {
  if (num_busy_ > 0) busy_seconds_ += seconds_since(changed_at_);
  changed_at_ = Clock::now();
  num_busy_ += change;
}

double IoThreads::take_busy_seconds() {
  const std::lock_guard lock(mutex_);
  change_num_busy(0);
  return std::exchange(busy_seconds_, 0);
}

}  // namespace sfi
