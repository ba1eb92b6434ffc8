// What the benchmarks, the evaluation and the tests plug into the engine that serves.
#pragma once

#include "coordinator/engine/engine.h"
#include "measure/synthetic.h"
#include "worker/plugin.h"

namespace sfi {

// Values for PluginRequest::observer.
inline constexpr int32_t kObserveLogits = 1;   // sends each token's logits, at its position
inline constexpr int32_t kObserveSupport = 2;  // sends SupportProbe's result for each span

// The plugin that runs on each rank. It fills supplied pages with random KV.
class Instruments : public WorkerPlugin {
 public:
  Instruments(Device& device, const ModelConfig& config) : device_(device), config_(config) {}

  void fill_page(const PagePool& pool, int64_t offset, int32_t first_position) override {
    synthetic_.fill(pool, offset, first_position);
  }
  std::unique_ptr<Observer> make_observer(const Admission& admission, Group& group,
                                          SendToCoordinator send) override;
  std::string run_task(const std::string& task, PageStore& store) override;

 private:
  Device& device_;
  const ModelConfig& config_;
  SyntheticPages synthetic_{device_, config_.heads};
};

// The measured speeds, summed over all ranks.
struct MachineLimits : DeviceLimits {
  double disk_bytes_per_second = 0;
};

// Measures each rank's speeds, overwriting `bytes` of its pool, where no page may lie.
MachineLimits measure_limits(Engine& engine, int64_t bytes, bool with_disk);

// Puts whole pages of random KV before the prompt, so that a long context needs no prefill.
void prepend_synthetic(SequenceRequest& request, int32_t num_tokens);

// A source of drafts whose behaviour is set in advance.
struct DraftScript {
  std::optional<int32_t>
      count;             // from fast steps, for each span; by default the usual policy chooses
  float acceptance = 1;  // each draft is left as it was made with this chance, or else spoilt
  uint64_t seed = 0;
  bool is_always_right = false;  // for a sequence whose tokens are forced
  bool copies = false;           // with a `count` of 0: the usual policy still copies drafts
};
MakeDrafter scripted_drafts(const DraftScript& script);

}  // namespace sfi
