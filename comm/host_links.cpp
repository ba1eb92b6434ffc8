#include "comm/host_links.h"

#include <algorithm>

#include "comm/control_channel.h"
#include "common/sizes.h"

namespace sfi {
namespace {

constexpr int64_t kMaxMessageBytes = kGiB;  // MPI counts in int
constexpr int kRingTag = 0;
constexpr int kUnusedTag = 1;
constexpr Seconds kSoonestNudge{0.01};

std::span<std::byte> on_host(DeviceBytes bytes) {
  return {bytes.address(), static_cast<size_t>(bytes.size())};
}

class HostTensors : public TensorTransport {
 public:
  HostTensors(HostLinks& links, Device& device, const ControlChannel& control)
      : links_(links), device_(device), control_(control) {}

  void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous) override {
    device_.synchronize();
    links_.pass(ranks, to_next, from_previous, control_);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    device_.synchronize();
    links_.exchange(sends, receives, control_);
  }

 private:
  HostLinks& links_;
  Device& device_;
  const ControlChannel& control_;
};

}  // namespace

void HostLinks::pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous,
                     const ControlChannel& control) {
  const auto count = [](int64_t left) {
    return static_cast<int>(std::min(left, kMaxMessageBytes));
  };
  const std::lock_guard lock(mutex_);
  finished_at_.reset();
  std::vector<MPI_Request> requests;
  for (int64_t at = 0; at < from_previous.size(); at += kMaxMessageBytes) {
    MPI_Irecv(from_previous.address() + at, count(from_previous.size() - at), MPI_BYTE,
              ranks.previous, kRingTag, ring_, &requests.emplace_back());
  }
  for (int64_t at = 0; at < to_next.size(); at += kMaxMessageBytes) {
    MPI_Isend(to_next.address() + at, count(to_next.size() - at), MPI_BYTE, ranks.next, kRingTag,
              ring_, &requests.emplace_back());
  }
  wait_until(control, [&] {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  });
}

void HostLinks::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                         const ControlChannel& control) {
  const std::lock_guard lock(mutex_);
  finished_at_.reset();
  std::vector<UcxWorker::Request> requests;
  for (const auto& [peer, bytes] : receives) {
    if (!bytes.empty()) requests.push_back(direct_.receive(peer, on_host(bytes)));
  }
  for (const auto& [peer, bytes] : sends) {
    if (!bytes.empty()) requests.push_back(direct_.send(peer, on_host(bytes)));
  }
  wait_until(control, [&] {
    while (direct_.progress()) {
    }
    return std::ranges::all_of(requests, &UcxWorker::Request::is_done);
  });
}

// The pauses double, so an idle rank soon sleeps undisturbed.
Seconds HostLinks::nudge() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return kSoonestNudge;
  if (!finished_at_) return Seconds::max();
  progress();
  return std::max(kSoonestNudge, Seconds(Clock::now() - *finished_at_));
}

std::string HostLinks::name_transports(int peer) {
  const std::lock_guard lock(mutex_);
  return direct_.name_transports(peer);
}

void HostLinks::progress() {
  int found = 0;
  MPI_Iprobe(MPI_ANY_SOURCE, kUnusedTag, ring_, &found, MPI_STATUS_IGNORE);
  while (direct_.progress()) {
  }
}

void HostLinks::wait_until(const ControlChannel& control, const std::function<bool()>& done) {
  const Pulse::Scope waiting(control.pulse(), Activity::in_transfer);
  control.wait_until([&] {
    if (done()) return true;
    progress();
    return false;
  });
  finished_at_ = Clock::now();
}

std::unique_ptr<TensorTransport> make_host_tensors(HostLinks& links, Device& device,
                                                   const ControlChannel& control) {
  return std::make_unique<HostTensors>(links, device, control);
}

}  // namespace sfi
