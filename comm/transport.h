// What a transport must provide. Everything else in this folder is written once, on top of these.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "comm/hosts.h"
#include "common/clock.h"
#include "common/error.h"
#include "kernels/device.h"

namespace sfi {

class ControlChannel;

struct Transfer {
  int peer;
  DeviceBytes bytes;
};

struct Neighbours {
  int next, previous;
};

// A library's own operations within this rank's group. They are queued like device operations, and
// may be recorded. See Group.
class GroupTransport {
 public:
  virtual ~GroupTransport() = default;

  virtual void average(DeviceSpan<float> values) = 0;
  virtual void all_gather(DeviceBytes blocks) = 0;
};

// Moves device memory, in order with the device's queued work. The worker's thread calls it. Both
// ends give the same size, and empty spans are skipped. Waits throw PeerError once a rank is lost.
class TensorTransport {
 public:
  virtual ~TensorTransport() = default;

  // One hop round the ring.
  virtual void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous) = 0;
  // Direct messages, which for each peer arrive in order. Other ranks need not call it.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;
  // Null if it has none.
  virtual GroupTransport* within_group() { return nullptr; }
};

struct ControlMessage {
  int sender;
  std::string bytes;
};

// Moves small host messages, in order for each pair of ranks. The control thread calls it.
class ControlTransport {
 public:
  virtual ~ControlTransport() = default;

  virtual void send(int peer, std::string bytes) = 0;
  // Returns the next received message, if any. It also makes progress on pending sends.
  virtual std::optional<ControlMessage> poll() = 0;
  virtual bool is_sending() const = 0;
  // Sleeps until there may be something to poll.
  virtual void wait(Seconds timeout) = 0;
  // Ends the present or the next `wait`. Safe from any thread.
  virtual void wake() = 0;
};

// One rank's handle on the whole job. It must outlive the transports that it opens.
class Job {
 public:
  virtual ~Job() = default;

  virtual int rank() const = 0;
  virtual const Hosts& hosts() const = 0;
  int size() const { return static_cast<int>(hosts().size()); }
  // Every rank calls these. The tensors are in memory that the host can read.
  virtual std::unique_ptr<ControlTransport> open_control() = 0;
  virtual std::unique_ptr<TensorTransport> open_tensors(Device& device,
                                                        const ControlChannel& control) = 0;
  // Ends every rank's process, where ranks are processes; otherwise returns.
  virtual void abort(int exit_code) = 0;
};

}  // namespace sfi
