#pragma once

#include "kernels/device.h"

namespace sfi {

// Passes everything on to another device: the base of those that watch some of its operations.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(Device& inner) : inner_(inner) {}

  std::string description() const override { return inner_.description(); }
  Device& back_end() override { return inner_.back_end(); }
  void check_supports(const ModelConfig& config) const override { inner_.check_supports(config); }
  bool takes_head_size(int head_dim) const override { return inner_.takes_head_size(head_dim); }
  std::string prepare_attention(const HeadShape& heads) override {
    return inner_.prepare_attention(heads);
  }
  DeviceTuning tuning() const override { return inner_.tuning(); }
  std::optional<GpuMemory> own_memory() const override { return inner_.own_memory(); }
  DeviceLimits measure_limits(DeviceBytes scratch) override {
    return inner_.measure_limits(scratch);
  }

  DeviceMemory allocate(int64_t bytes) override { return inner_.allocate(bytes); }
  Weight load(const HostTensor& tensor) override { return inner_.load(tensor); }
  std::vector<Weight> load_stack(std::span<const HostTensor> tensors) override {
    return inner_.load_stack(tensors);
  }
  void upload(std::span<const std::byte> from, DeviceBytes to) override { inner_.upload(from, to); }
  void download(ConstDeviceBytes from, std::span<std::byte> to) override {
    inner_.download(from, to);
  }
  void synchronize() override { inner_.synchronize(); }
  std::span<std::byte> host_view(DeviceBytes memory) override { return inner_.host_view(memory); }
  Pin pin(std::span<std::byte> memory) override { return inner_.pin(memory); }
  void copy_in(std::span<const std::byte> pinned, DeviceBytes to) override {
    inner_.copy_in(pinned, to);
  }
  void copy_out(ConstDeviceBytes from, std::span<std::byte> pinned) override {
    inner_.copy_out(from, pinned);
  }

  bool can_overlap() const override { return inner_.can_overlap(); }
  Aside run_aside(const std::function<void()>& enqueue) override {
    return inner_.run_aside(enqueue);
  }
  void join(Aside work) override { inner_.join(work); }
  bool is_done(Aside work) override { return inner_.is_done(work); }
  void begin_range(const char* name) override { inner_.begin_range(name); }
  void end_range() override { inner_.end_range(); }
  int64_t batch_bucket(int64_t num_rows) const override { return inner_.batch_bucket(num_rows); }
  // A watcher downloads in mid-step, which a recording forbids.
  void run_recorded(int64_t /*key*/, const std::function<void()>& enqueue) override { enqueue(); }
  int64_t num_recording_resets() const override { return inner_.num_recording_resets(); }
  void drop_recordings() override { inner_.drop_recordings(); }

#define SFI_OPERATION(name, Args) \
  void name(const Args& args) override { inner_.name(args); }
#include "kernels/operations.inc"

 protected:
  Device& inner() { return inner_; }

 private:
  Device& inner_;
};

}  // namespace sfi
