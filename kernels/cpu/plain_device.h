#pragma once

#include "common/error.h"
#include "kernels/cpu/threads.h"
#include "kernels/device.h"

namespace sfi::cpu {

// Every operation as the simplest loops over host memory: the twin that faster kernels are held
// to. The operations that cost little are also the ones that CpuDevice runs.
class PlainDevice : public Device {
 public:
  explicit PlainDevice(int num_threads = 1) : threads_(num_threads) {}

  std::string description() const override;
  void check_supports(const ModelConfig& /*config*/) const override {}
  DeviceLimits measure_limits(DeviceBytes scratch) override;

  DeviceMemory allocate(int64_t bytes) override;
  Weight load(const HostTensor& tensor) override;
  std::vector<Weight> load_stack(std::span<const HostTensor> tensors) override;
  void upload(std::span<const std::byte> from, DeviceBytes to) override;
  void download(ConstDeviceBytes from, std::span<std::byte> to) override;
  void synchronize() override {}
  std::span<std::byte> host_view(DeviceBytes memory) override {
    return {memory.address(), static_cast<size_t>(memory.size())};
  }
  int64_t batch_bucket(int64_t num_rows) const override { return num_rows; }
  void run_recorded(int64_t /*key*/, const std::function<void()>& enqueue) override { enqueue(); }

#define SFI_OPERATION(name, Args) void name(const Args& args) override;
#include "kernels/operations.inc"

 protected:
  Threads& threads() { return threads_; }
  int num_threads() const { return threads_.count(); }
  // Ends `score_blocks`, once the scores are there.
  static void find_best_blocks(const ScoreBlocksArgs& args);

 private:
  Threads threads_;
};

}  // namespace sfi::cpu
