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
#include "kernels/gather_ops.h"
#include "kernels/gpu_room.h"
#include "kernels/memory.h"
#include "kernels/recall_ops.h"
#include "kernels/sampling_ops.h"
#include "kernels/selector_ops.h"
#include "kernels/share_sampling_ops.h"
#include "kernels/sparse_ops.h"
#include "kernels/state_ops.h"
#include "model/safetensors.h"

namespace sfi {

struct DeviceLimits {
  double bytes_per_second = 0;  // reading memory
  double flops = 0;             // in the arithmetic that the matrix products use
};

// How the steps should divide their work to suit a device.
struct DeviceTuning {
  // The Selector takes as many layers at a time as fit their attention logits in this, and at least
  // one. On a CPU the logits should stay in cache; a GPU needs many lists to be fully used.
  int64_t evidence_bytes_per_pass = 8 * kMiB;
  int64_t sketched_bytes_at_once = 32 * kMiB;  // of KV, on each rank
  // Recall takes as many rows at a time as have this many guesses, and at least one.
  int64_t guesses_at_once = 32 * kMiB;
};

// A handle to work that Device::run_aside queued on the second stream.
enum class Aside : uint32_t {};

// A CPU or GPU back end: its memory, its queue of work and its kernels.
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
  // The real device behind any wrappers. Transports such as NCCL need it to reach the memory.
  virtual Device& back_end() { return *this; }
  // Throws InputError if this device has no kernels for the model.
  virtual void check_supports(const ModelConfig& config) const = 0;
  // Of the sizes that some GPU takes: one with little shared memory lacks the largest.
  virtual bool takes_head_size(int /*head_dim*/) const { return true; }
  // Sets up a library's attention (cuDNN's) for these heads, if the device has one. Returns a line
  // for the log, which may be empty. `attend` works without this call.
  virtual std::string prepare_attention(const HeadShape& /*heads*/) { return {}; }
  virtual DeviceTuning tuning() const { return {}; }
  // Empty if the device shares the host's memory.
  virtual std::optional<GpuMemory> own_memory() const { return {}; }
  // Measures bandwidth and arithmetic speed, in a fraction of a second. It overwrites `scratch`, or
  // allocates a larger buffer if `scratch` is small enough to stay in a cache.
  virtual DeviceLimits measure_limits(DeviceBytes scratch) = 0;

  // Returns uninitialised memory. Throws InputError if there is no room.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  // The result may refer to `tensor`'s bytes, which must then outlive it.
  virtual Weight load(const HostTensor& tensor) = 0;
  // Like `load`, for matrices that one operation reads together or chooses among.
  virtual std::vector<Weight> load_stack(std::span<const HostTensor> tensors) = 0;
  // `from` may be reused as soon as this returns.
  virtual void upload(std::span<const std::byte> from, DeviceBytes to) = 0;
  virtual void download(ConstDeviceBytes from, std::span<std::byte> to) = 0;
  virtual void synchronize() = 0;

  // Gives the host direct access to `memory` if it is host memory and the device runs operations
  // synchronously. Otherwise returns an empty span.
  virtual std::span<std::byte> host_view(DeviceBytes /*memory*/) { return {}; }
  // Page-locks host memory for `copy_in` and `copy_out`. Throws InputError if it cannot.
  virtual Pin pin(std::span<std::byte> /*memory*/) { return {}; }
  // Asynchronous copies: the host must not touch `pinned` until they are done.
  virtual void copy_in(std::span<const std::byte> pinned, DeviceBytes to) { upload(pinned, to); }
  virtual void copy_out(ConstDeviceBytes from, std::span<std::byte> pinned) {
    download(from, pinned);
  }

  // Whether the work of `run_aside` really runs at the same time as other work.
  virtual bool can_overlap() const { return false; }
  // Queues the copies, transfers and merges that `enqueue` makes on a second stream, after all
  // earlier work on both streams. Later operations must not touch their memory until `join`.
  virtual Aside run_aside(const std::function<void()>& enqueue) {
    enqueue();
    return {};
  }
  // Makes later operations wait for `work`, and for all earlier work on the second stream.
  virtual void join(Aside /*work*/) {}
  // Whether `work` has finished. This call never blocks.
  virtual bool is_done(Aside /*work*/) { return true; }

  // Label the work queued between the two calls, for the device's profiler. Ranges may nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() {}

  // The size to pad a fast step's batch to, so that few different CUDA graphs are recorded.
  virtual int64_t batch_bucket(int64_t num_rows) const = 0;
  // Runs `enqueue`, or replays a recording (a CUDA graph) of an earlier call with the same `key`.
  // Until memory is next freed, such calls must queue the same operations on the same addresses.
  // They must not upload, download or wait.
  virtual void run_recorded(int64_t key, const std::function<void()>& enqueue) = 0;
  // How often freeing memory has ended all recordings.
  virtual int64_t num_recording_resets() const { return 0; }
  // Ends all recordings, without counting that.
  virtual void drop_recordings() {}

#define SFI_OPERATION(name, Args) virtual void name(const Args& args) = 0;
#include "kernels/operations.inc"
};

}  // namespace sfi
