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
  std::optional<int64_t> spare_bytes(int64_t /*weight_bytes*/) const override { return {}; }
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

  void embed(const EmbedArgs& args) override;
  void linear(const LinearArgs& args) override;
  void mix_experts(const ExpertArgs& args) override;
  void rotary(const RotaryArgs& args) override;
  void rotate(const RotateArgs& args) override;
  void sample(const SampleArgs& args) override;

  void attend(const AttentionArgs& args) override;
  void merge(const HeadShape& heads, DeviceSpan<const float> from, DeviceSpan<float> into) override;
  void copy_kv(const CopyKvArgs& args) override;
  void pack(const PackArgs& args) override;
  void unpack(const PackArgs& args) override;

  void sum_logits(const SelectorArgs& args, DeviceSpan<float> lse) override;
  void weigh_candidates(const SelectorArgs& args, DeviceSpan<const float> all_lse,
                        DeviceSpan<SelectorSums> sums) override;
  void score_candidates(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums,
                        DeviceSpan<RankedCandidate> best) override;
  void pick_candidates(const PickArgs& args) override;
  void finish_selection(const FinishArgs& args) override;
  void list_support_moves(const SupportMovesArgs& args) override;

 protected:
  Threads& threads() { return threads_; }
  int num_threads() const { return threads_.count(); }

 private:
  Threads threads_;
};

}  // namespace sfi::cpu
