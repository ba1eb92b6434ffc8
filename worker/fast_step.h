#pragma once

#include <span>
#include <vector>

#include "kvstore/page_pool.h"
#include "worker/attention_tables.h"
#include "worker/forward.h"
#include "worker/recall.h"
#include "worker/sequence.h"
#include "worker/state/delta_runs.h"
#include "worker/state/window_attention.h"

namespace sfi {

// Decodes one token for each sequence of a batch, attending only to their working sets and to what
// it recalls from their sketches. These lie in this rank's group, so a fast step never leaves it.
class FastStep {
 public:
  struct Result {
    Sampled sampled;
    int64_t index;  // for Forward::read_logits
  };

  FastStep(Device& device, Group& group, Forward& forward, const PagePool& pool)
      : device_(device), group_(group), forward_(forward), pool_(pool) {}

  // `sequences` are those of the whole group, in order of decoding rank.
  std::vector<Result> run(std::span<Sequence* const> sequences);

 private:
  // Adds the rows of one decoding rank's sequences, and returns the sequence of each.
  std::vector<const Sequence*> add_rows(std::span<Sequence* const> sequences,
                                        Forward::Input& input) const;
  AttentionArgs prepare_attention(std::span<const Sequence* const> rows);
  void prepare_states(std::span<const Sequence* const> rows);
  // Returns what the layer's mixer makes of the own rows.
  DeviceSpan<float> mix(int layer, AttentionArgs attention);

  Device& device_;
  Group& group_;
  Forward& forward_;
  const PagePool& pool_;
  Recall recall_{device_, pool_, forward_.config().heads};
  WindowAttention windows_{device_, forward_, pool_};
  DeltaRuns delta_{device_, forward_, pool_};
  DeviceArray<float> delta_outputs_{device_};
  DeviceAttentionTables tables_{device_};
  DeviceArray<int64_t> kv_offsets_{device_};
  DeviceArray<float> queries_{device_};
  DeviceArray<float> partials_{device_};
};

}  // namespace sfi
