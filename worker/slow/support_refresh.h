#pragma once

#include "worker/slow/gather.h"
#include "worker/slow/ring_attention.h"
#include "worker/slow/sketcher.h"

namespace sfi {

// Keeps working sets in step with their contexts: it runs the Selector on a slow step's attention
// logits, and gathers the chosen rows onto each sequence's decoding rank. Each call adds what this
// rank sends to the spans' traffic.
class SupportRefresh {
 public:
  SupportRefresh(const StepParts& parts, PageStream& stream, const RingAttention& attention)
      : parts_(parts),
        attention_(attention),
        gather_(parts.device, parts.communicator, parts.store.pool(), stream),
        sketcher_(parts.device, parts.communicator, parts.store.pool(), stream, config_.heads) {}

  // Sizes the buffers. Returns how many layers' logits are kept before `select` must read them.
  int prepare(StepLayout& layout, bool streams);
  // The buffer for the attention logits of the `index`th of those layers.
  DeviceSpan<float> evidence(int64_t index) const {
    return evidence_.span().subspan(index * layout_->evidence_size);
  }
  // Copies the KV that fast steps made from the working sets to its pages.
  void store_fast_rows();
  void select(const Range& layers);
  // Updates `layers` of the spans' working sets to their new supports, and extends their sketches.
  void gather(const Range& layers);

 private:
  void run_selector(const SelectorArgs& args, const Sequence& sequence,
                    DeviceSpan<RankedCandidate> selected);
  void score(const ScoreArgs& args, int64_t most_pages);
  DeviceSpan<RankedCandidate> best_of(const SpanLayout& span, const Range& layers) const;
  DeviceSpan<const RankedCandidate> finish_selection(const SpanLayout& span, const Range& layers);

  StepParts parts_;
  const RingAttention& attention_;
  const ModelConfig& config_ = parts_.forward.config();
  // Here, layers are those that the pages have.
  const int num_layers_ = static_cast<int>(parts_.store.pool().layout().num_layers);
  StepLayout* layout_ = nullptr;
  Gather gather_;
  Sketcher sketcher_;
  DeviceArray<float> evidence_{parts_.device}, lse_{parts_.device}, head_sums_{parts_.device};
  DeviceArray<SelectorSums> sums_{parts_.device};
  DeviceArray<RankedCandidate> all_best_{parts_.device}, best_{parts_.device};
  Blocks best_by_span_;  // a span's block is empty except on its decoding rank
};

}  // namespace sfi
