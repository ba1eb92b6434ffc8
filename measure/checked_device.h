#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "measure/forwarding_device.h"

namespace sfi {

struct Agreement {
  int64_t num_values = 0;
  int64_t num_wrong = 0;
};

// How reports name a kernel's version for a KV type.
inline std::string name_for_type(const std::string& kernel, KvType type) {
  return type == KvType::bf16 ? kernel : kernel + ", " + name_of(type);
}

// Runs every operation on a device and, from the same inputs, in the CPU's plain loops, and counts
// the values on which they differ by more than bf16 rounding. It waits after each, so it is slow.
class CheckedDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  // By kernel.
  const std::map<std::string, Agreement>& agreements() const { return agreements_; }

  Weight load(const HostTensor& tensor) override;
  std::vector<Weight> load_stack(std::span<const HostTensor> tensors) override;
  void embed(const EmbedArgs& args) override;
  void linear(const LinearArgs& args) override;
  void mlp(const MlpArgs& args) override;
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

 private:
  class Mirror;

  // Entries of `expected` that are NaN are not compared: the operation leaves them undefined.
  void compare(const std::string& kernel, std::span<const float> actual,
               std::span<const float> expected, double tolerance);
  void count(const std::string& kernel, bool agrees);

  cpu::PlainDevice plain_;
  std::map<const void*, Weight> plain_weights_;
  std::vector<float> evidence_;  // the plain Selector's, between its stages
  std::map<std::string, Agreement> agreements_;
};

}  // namespace sfi
