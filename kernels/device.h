#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention_ops.h"
#include "kernels/dense_ops.h"
#include "kernels/memory.h"
#include "kernels/sampling_ops.h"
#include "kernels/selector_ops.h"
#include "model/safetensors.h"

namespace sfi {

struct DeviceLimits {
  double bytes_per_second = 0;  // reading memory
  double flops = 0;             // in the arithmetic that the matrix products use
};

// How the algorithm should cut its work for a device.
struct DeviceTuning {
  // The Selector takes as many layers at a time as have evidence that fits in this, and at least
  // one. A CPU wants it to stay in a cache, and a GPU wants enough lists to fill it.
  int64_t evidence_bytes_per_pass = 8 * kMiB;
  // Whether copying a whole support within the device costs less than finding what has changed.
  bool gathers_whole_supports = false;
};

// Names work that was queued aside.
enum class Aside : uint32_t {};

// What the model and the algorithm need of a processor.
//
// Operations are queued and run in order; only `download` and `synchronize` wait for them. One
// thread at a time may use a device.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual std::string description() const = 0;
  // This device, or the one that it wraps: what a transport for its memory works with.
  virtual Device& back_end() { return *this; }
  // Throws InputError if this device has no kernels for the model.
  virtual void check_supports(const ModelConfig& config) const = 0;
  // Readies a library's attention for these heads, if the device has one. Returns a sentence for
  // the log, or nothing. `attend` works without this call.
  virtual std::string prepare_attention(const HeadShape& /*heads*/) { return {}; }
  virtual DeviceTuning tuning() const { return {}; }
  // What the KV may take when the user names no size, before `weight_bytes` are loaded. Empty if
  // the device shares the host's memory.
  virtual std::optional<int64_t> spare_bytes(int64_t weight_bytes) const = 0;
  // Takes a fraction of a second. It overwrites `scratch`, or memory of its own if that is small
  // enough to stay in a cache.
  virtual DeviceLimits measure_limits(DeviceBytes scratch) = 0;

  // The contents are undefined. Throws InputError if there is no room.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  // The result may refer to `tensor`'s bytes, which must then outlive it.
  virtual Weight load(const HostTensor& tensor) = 0;
  // The same for matrices that one operation reads together, or chooses among.
  virtual std::vector<Weight> load_stack(std::span<const HostTensor> tensors) = 0;
  // `from` may be reused as soon as this returns.
  virtual void upload(std::span<const std::byte> from, DeviceBytes to) = 0;
  virtual void download(ConstDeviceBytes from, std::span<std::byte> to) = 0;
  virtual void synchronize() = 0;

  // The same bytes for the host to write, if they are its own memory and no operation is ever left
  // queued. Else empty.
  virtual std::span<std::byte> host_view(DeviceBytes /*memory*/) { return {}; }
  // Lets the two copies below use whole pages of host memory. Throws InputError if it cannot.
  virtual Pin pin(std::span<std::byte> /*memory*/) { return {}; }
  // These are only queued: the host must leave its side alone until they are done.
  virtual void copy_in(std::span<const std::byte> pinned, DeviceBytes to) { upload(pinned, to); }
  virtual void copy_out(ConstDeviceBytes from, std::span<std::byte> pinned) {
    download(from, pinned);
  }

  // Whether work queued aside can run at the same time as the rest.
  virtual bool can_overlap() const { return false; }
  // Queues the copies, transfers and merges of `enqueue` on a second queue, after all earlier work
  // of both. Later operations must leave their memory alone until `join`.
  virtual Aside run_aside(const std::function<void()>& enqueue) {
    enqueue();
    return {};
  }
  // Makes later operations follow `work`, and all that was queued aside before it.
  virtual void join(Aside /*work*/) {}
  // It does not wait.
  virtual bool is_done(Aside /*work*/) { return true; }

  // Names the work that is queued between the two, for the device's profiler. They nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() {}

  // Rows to pad a fast step's batch to, so that few different steps are recorded.
  virtual int64_t batch_bucket(int64_t num_rows) const = 0;
  // Does what `enqueue` does, perhaps by replaying an earlier call with the same `key`. Until
  // memory is next freed, those calls must queue the same operations on the same addresses, and
  // they may not upload, download or wait.
  virtual void run_recorded(int64_t key, const std::function<void()>& enqueue) = 0;

#define SFI_OPERATION(name, Args) virtual void name(const Args& args) = 0;
#include "kernels/operations.inc"
};

}  // namespace sfi
