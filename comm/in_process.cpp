#include "comm/in_process.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "comm/control_channel.h"
#include "common/machine.h"
#include "kernels/device_array.h"

namespace sfi {
namespace {

// All that waits for one rank.
struct Inbox {
  explicit Inbox(int num_ranks) : direct(num_ranks) {}

  std::mutex mutex;
  std::condition_variable control_changed, tensor_arrived;
  bool woken = false;
  std::deque<ControlMessage> control;
  std::deque<std::vector<std::byte>> ring;
  std::vector<std::deque<std::vector<std::byte>>> direct;  // by sender
};

using Inboxes = std::deque<Inbox>;

class InProcessControl : public ControlTransport {
 public:
  InProcessControl(Inboxes& inboxes, int rank) : inboxes_(inboxes), rank_(rank) {}

  void send(int peer, std::string bytes) override {
    Inbox& inbox = inboxes_[peer];
    const std::lock_guard lock(inbox.mutex);
    inbox.control.push_back({rank_, std::move(bytes)});
    inbox.control_changed.notify_one();
  }

  std::optional<ControlMessage> poll() override {
    const std::lock_guard lock(own().mutex);
    if (own().control.empty()) return std::nullopt;
    ControlMessage message = std::move(own().control.front());
    own().control.pop_front();
    return message;
  }

  bool is_sending() const override { return false; }

  void wait(Seconds timeout) override {
    std::unique_lock lock(own().mutex);
    own().control_changed.wait_for(lock, timeout,
                                   [&] { return own().woken || !own().control.empty(); });
    own().woken = false;
  }

  void wake() override {
    const std::lock_guard lock(own().mutex);
    own().woken = true;
    own().control_changed.notify_one();
  }

 private:
  Inbox& own() { return inboxes_[rank_]; }

  Inboxes& inboxes_;
  int rank_;
};

class InProcessTensors : public TensorTransport {
 public:
  InProcessTensors(Inboxes& inboxes, Device& device, const ControlChannel& control)
      : inboxes_(inboxes), device_(device), control_(control), own_(inboxes[control.rank()]) {}

  void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous) override {
    Inbox& next = inboxes_[ranks.next];
    put(to_next, next, next.ring);
    take(own_.ring, from_previous);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    for (const Transfer& send : sends) {
      put(send.bytes, inboxes_[send.peer], inboxes_[send.peer].direct[control_.rank()]);
    }
    for (const Transfer& receive : receives) take(own_.direct[receive.peer], receive.bytes);
  }

 private:
  using Queue = std::deque<std::vector<std::byte>>;

  void put(ConstDeviceBytes bytes, Inbox& inbox, Queue& queue) {
    if (bytes.empty()) return;
    std::vector<std::byte> copy = download(device_, bytes);
    const std::lock_guard lock(inbox.mutex);
    queue.push_back(std::move(copy));
    inbox.tensor_arrived.notify_one();
  }

  void take(Queue& queue, DeviceBytes bytes) {
    if (bytes.empty()) return;
    std::unique_lock lock(own_.mutex);
    while (!own_.tensor_arrived.wait_for(lock, Seconds(0.02), [&] { return !queue.empty(); })) {
      control_.check();
    }
    const std::vector<std::byte> copy = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    upload(device_, copy, bytes);
  }

  Inboxes& inboxes_;
  Device& device_;
  const ControlChannel& control_;
  Inbox& own_;
};

class InProcessJob : public Job {
 public:
  InProcessJob(std::shared_ptr<Inboxes> inboxes, int rank)
      : inboxes_(std::move(inboxes)), rank_(rank), hosts_(inboxes_->size(), host_name()) {}

  int rank() const override { return rank_; }
  const Hosts& hosts() const override { return hosts_; }

  std::unique_ptr<ControlTransport> open_control() override {
    return std::make_unique<InProcessControl>(*inboxes_, rank_);
  }

  std::unique_ptr<TensorTransport> open_tensors(Device& device,
                                                const ControlChannel& control) override {
    return std::make_unique<InProcessTensors>(*inboxes_, device, control);
  }

  void abort(int /*exit_code*/) override {}

 private:
  std::shared_ptr<Inboxes> inboxes_;
  int rank_;
  Hosts hosts_;
};

}  // namespace

std::vector<std::unique_ptr<Job>> make_in_process_jobs(int num_ranks) {
  const auto inboxes = std::make_shared<Inboxes>();
  std::vector<std::unique_ptr<Job>> jobs(num_ranks);
  for (int rank = 0; rank < num_ranks; ++rank) inboxes->emplace_back(num_ranks);
  for (int rank = 0; rank < num_ranks; ++rank)
    jobs[rank] = std::make_unique<InProcessJob>(inboxes, rank);
  return jobs;
}

}  // namespace sfi
