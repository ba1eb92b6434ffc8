// Tensors in host memory: MPI carries the ring, and UCX the direct messages.
#pragma once

#include <mpi.h>

#include <functional>
#include <mutex>

#include "comm/ucx.h"

namespace sfi {

// In both libraries a send is done once its buffer is free, which may be before its socket has
// taken it all, and the rest moves only inside their calls. So a wait on either drives both, and
// the control thread does so between transfers.
class HostLinks {
 public:
  // `direct` outlives it.
  HostLinks(MPI_Comm ring, UcxWorker& direct) : ring_(ring), direct_(direct) {}

  void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous,
            const ControlChannel& control);
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                const ControlChannel& control);

  // Safe from any thread. Returns how soon to call it again.
  Seconds nudge();

  // Those that direct messages to `peer` take.
  std::string name_transports(int peer);

 private:
  void progress();
  void wait_until(const ControlChannel& control, const std::function<bool()>& done);

  MPI_Comm ring_;
  UcxWorker& direct_;
  std::mutex mutex_;
  // Empty after a transfer that failed, whose buffers may be gone.
  std::optional<Clock::time_point> finished_at_;
};

std::unique_ptr<TensorTransport> make_host_tensors(HostLinks& links, Device& device,
                                                   const ControlChannel& control);

}  // namespace sfi
