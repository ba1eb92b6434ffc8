#pragma once

#include <array>
#include <map>

#include "common/clock.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/library_attention.h"

namespace sfi::cuda {

// One GPU, with a main stream and a second one for `run_aside`. Only the thread that opened it may
// use it, since CUDA's current device is set per thread.
class CudaDevice : public Device {
 public:
  // The GPU must already be the calling thread's current device.
  explicit CudaDevice(const cudaDeviceProp& properties);
  ~CudaDevice() override;

  // The stream that operations go to now: the second one during `run_aside`.
  cudaStream_t stream() const { return (is_aside_ ? side_stream_ : stream_).get(); }
  // Waits call the watch as they poll. It should throw if the work will never finish.
  using Watch = std::function<void(Seconds waited)>;
  void set_watch(Watch watch) { watch_ = std::move(watch); }

  std::string description() const override { return description_; }
  void check_supports(const ModelConfig& config) const override;
  bool takes_head_size(int head_dim) const override;
  std::string prepare_attention(const HeadShape& heads) override;
  DeviceTuning tuning() const override;
  std::optional<GpuMemory> own_memory() const override;
  DeviceLimits measure_limits(DeviceBytes scratch) override;

  DeviceMemory allocate(int64_t bytes) override;
  Weight load(const HostTensor& tensor) override;
  std::vector<Weight> load_stack(std::span<const HostTensor> tensors) override;
  void upload(std::span<const std::byte> from, DeviceBytes to) override;
  void download(ConstDeviceBytes from, std::span<std::byte> to) override;
  void synchronize() override;
  Pin pin(std::span<std::byte> memory) override;
  void copy_in(std::span<const std::byte> pinned, DeviceBytes to) override;
  void copy_out(ConstDeviceBytes from, std::span<std::byte> pinned) override;
  bool can_overlap() const override { return true; }
  Aside run_aside(const std::function<void()>& enqueue) override;
  void join(Aside work) override;
  bool is_done(Aside work) override;
  void begin_range(const char* name) override;
  void end_range() override;
  int64_t batch_bucket(int64_t num_rows) const override;
  void run_recorded(int64_t key, const std::function<void()>& enqueue) override;
  int64_t num_recording_resets() const override { return num_recording_resets_; }
  void drop_recordings() override { graphs_.clear(); }

#define SFI_OPERATION(name, Args) \
  void name(const Args& args) override { cuda::name(context(), args); }
#include "kernels/operations.inc"

 private:
  using Graph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

  Context context() {
    return {stream(), num_multiprocessors_, can_start_early_, is_hopper_, scratch_,
            blas_,    library_.get()};
  }
  // Returns false if the job is ending, and queued work may never finish.
  bool try_synchronize() noexcept;
  void release(std::byte* address) noexcept;
  // Returns pinned host memory that no queued copy is using.
  std::span<std::byte> take_staging(size_t bytes);
  Graph record(const std::function<void()>& enqueue);
  double time(const std::function<void()>& enqueue);

  std::string description_;
  int num_multiprocessors_;
  int64_t total_bytes_;
  size_t shared_bytes_;  // that a block may have
  bool is_hopper_;
  bool can_start_early_ = kernels_can_start_early();
  Stream stream_ = make_stream();
  Stream side_stream_ = make_stream(true);
  bool is_aside_ = false;
  Event before_aside_ = make_event();
  // A ring of events. Waiting on one that has since been reused is safe, and only takes longer.
  std::array<Event, 16> after_aside_;
  uint32_t num_asides_ = 0;
  Watch watch_;
  Handle<std::byte*, cudaFreeHost> staging_;
  size_t staging_used_ = 0;
  // A null graph marks a key that has run once unrecorded, to size the scratch memory it needs.
  std::map<int64_t, Graph> graphs_;
  int64_t num_recording_resets_ = 0;
  DeviceArray<std::byte> scratch_{*this};
  Blas blas_;
  std::unique_ptr<LibraryAttention> library_;  // for the heads that were last prepared
};

}  // namespace sfi::cuda
