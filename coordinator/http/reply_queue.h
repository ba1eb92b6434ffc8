#pragma once

#include <mutex>
#include <utility>

#include "coordinator/http/http.h"

namespace sfi {

// Carries a reply from any thread to the connection that sends it.
class ReplyQueue : public HttpReply {
 public:
  struct Pending {
    std::optional<HttpResponse> head;  // with the whole body, unless `streams`
    bool streams = false;
    std::string bytes;
    bool ended = false;
    bool abandoned = false;
    std::function<HttpResponse()> make;  // the connection runs it elsewhere, and sends the result
  };

  // `wake` tells the connection that there is something to take.
  ReplyQueue(std::function<void()> wake, int64_t max_unsent_bytes)
      : wake_(std::move(wake)), max_unsent_bytes_(max_unsent_bytes) {}

  void send(HttpResponse response) override {
    change([&] { pending_ = {.head = std::move(response), .ended = true}; });
  }
  void send_later(std::function<HttpResponse()> make) override {
    change([&] { pending_.make = std::move(make); });
  }
  void begin_stream(HttpResponse head) override {
    change([&] { pending_ = {.head = std::move(head), .streams = true}; });
  }
  void write(const std::string& bytes) override {
    bool overflows = false;
    change([&] {
      // The largest write is left out, so that one big event does not look like a stalled client.
      largest_write_ = std::max(pending_.bytes.empty() ? 0 : largest_write_, std::ssize(bytes));
      pending_.bytes += bytes;
      overflows = std::ssize(pending_.bytes) - largest_write_ > max_unsent_bytes_;
    });
    if (overflows) abandon();
  }
  void end_stream() override {
    change([&] { pending_.ended = true; });
  }
  void on_abandoned(std::function<void()> callback) override {
    std::unique_lock lock(mutex_);
    if (pending_.ended) return;
    if (!pending_.abandoned) {
      on_abandoned_ = std::move(callback);
      return;
    }
    lock.unlock();
    callback();
  }

  Pending take() {
    const std::lock_guard lock(mutex_);
    return {std::exchange(pending_.head, {}),
            pending_.streams,
            std::exchange(pending_.bytes, {}),
            pending_.ended,
            pending_.abandoned,
            std::exchange(pending_.make, {})};
  }

  // Drops the reply and runs the `on_abandoned` callback, unless the reply has ended. `wake` is
  // never called afterwards.
  void abandon() {
    std::function<void()> callback;
    change([&] {
      pending_ = {.abandoned = true};
      callback = std::move(on_abandoned_);
    });
    if (callback) callback();
  }

 private:
  template <typename Change>
  void change(Change apply) {
    const std::lock_guard lock(mutex_);
    if (pending_.ended || pending_.abandoned) return;
    apply();
    wake_();
  }

  std::mutex mutex_;
  std::function<void()> wake_;
  int64_t max_unsent_bytes_;
  Pending pending_;
  int64_t largest_write_ = 0;  // among the writes that are not taken yet
  std::function<void()> on_abandoned_;
};

}  // namespace sfi
