#pragma once

#include "kvstore/page_stream.h"
#include "worker/slow/step_layout.h"
#include "worker/slow/step_parts.h"
#include "worker/slow/step_tables.h"

namespace sfi {

// Attention of a sparse prefill's chunk over this rank's pages. Each run of its rows reads the
// blocks that it chooses by their mean keys, and the mean rows of the others. The ranks exchange
// each query's log-sum-exp and each run's best score, so the choice is the same on any number.
class SparseAttention {
 public:
  SparseAttention(const StepParts& parts, PageStream& stream) : parts_(parts), stream_(stream) {}

  // The step has one span, of whole pages. The other calls use `layout` until the next step.
  void prepare(const StepLayout& layout);
  // The layer's new KV must be in its pages. Writes this rank's partial results for all rows.
  void attend(int layer, DeviceSpan<const float> queries, DeviceSpan<float> partials);
  // Waits for the device, and returns this rank's counts for the step's layers.
  BlockCounts finish(bool ends_chunk);

 private:
  void upload_tables(const std::vector<AttentionPage>& pages);
  // Starts to read one paged layer of cold pages, and sets each one's offset to its place in the
  // stream.
  void start_stream(std::span<AttentionPage> pages, int place);
  DeviceSpan<const Bf16> next_batch();
  void summarize(int place);
  void choose(const AttentionArgs& means);
  void prepare_chosen_cold_pages(int place);

  StepParts parts_;
  PageStream& stream_;
  const HeadShape& heads_ = parts_.forward.config().heads;
  const PagePool& pool_ = parts_.store.pool();
  const StepLayout* layout_ = nullptr;
  Sequence* sequence_ = nullptr;
  BlockPlaces places_;
  std::vector<AttentionPage> warm_, cold_;  // this rank's pages, in device memory and outside it
  int64_t num_layers_ = 0;                  // that the step has attended for

  StepTables tables_{parts_.device};
  DeviceAttentionTables mean_tables_{parts_.device};
  AttentionArgs means_;
  DeviceArray<KvMove> warm_moves_{parts_.device}, cold_moves_{parts_.device};
  BlockMoves taking_lse_{parts_.device};
  DeviceArray<float> lse_{parts_.device}, scores_{parts_.device}, all_best_{parts_.device};
  DeviceArray<BlockUse> uses_{parts_.device};
  DeviceArray<int32_t> num_whole_{parts_.device};  // [layers][lines]
};

}  // namespace sfi
