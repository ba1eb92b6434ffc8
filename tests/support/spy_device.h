#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "measure/forwarding_device.h"

namespace sfi::test {

// What the ranks' devices saw of one sequence, and what they should make it say.
struct Observations {
  std::map<int32_t, Token> forced;  // by the position of the row that samples

  std::mutex mutex;
  std::map<int32_t, std::vector<float>> logits;  // by the position of the row
  // For each layer of each slow step that scored: [KV head][line][position] and [KV head][budget].
  std::vector<std::vector<float>> evidence;
  std::vector<std::vector<int32_t>> selected;
  std::vector<int32_t> finished;  // the same after `follow`, `memory` and `recency`, end to end
  int64_t pages_read = 0;         // by all groups, in all layers
};

// Passes everything on to another device, whose new memory it first fills with NaN.
class SpyDevice : public ForwardingDevice {
 public:
  SpyDevice(std::unique_ptr<Device> inner, Observations& seen)
      : ForwardingDevice(*inner), owned_(std::move(inner)), seen_(seen) {}

  DeviceMemory allocate(int64_t bytes) override;
  void sample(const SampleArgs& args) override;
  void attend(const AttentionArgs& args) override;
  void sum_logits(const SumLogitsArgs& call) override;
  void pick_candidates(const PickArgs& args) override;
  void finish_selection(const FinishArgs& args) override;

 private:
  std::unique_ptr<Device> owned_;
  Observations& seen_;
  size_t layers_scored_ = 0;
  int64_t num_kv_heads_ = 1;
};

}  // namespace sfi::test
