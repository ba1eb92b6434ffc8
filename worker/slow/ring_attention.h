#pragma once

#include "kvstore/page_stream.h"
#include "worker/slow/relay.h"
#include "worker/slow/sparse_attention.h"

namespace sfi {

// Attention of a slow step's rows over whole contexts. The queries go to every rank, each rank
// attends over its own pages, and the partial results are merged on the rank that owns the row.
class RingAttention {
 public:
  RingAttention(const StepParts& parts, PageStream& stream) : parts_(parts), stream_(stream) {}

  // Uploads the step's tables. The other calls use `layout` until the next step.
  void prepare(const StepLayout& layout, bool is_sparse);
  // Computes a layer's queries, keys and values. One of the next two calls must follow.
  void project(int layer);
  // Only stores the layer's KV, for a layer whose output nobody needs.
  void store_kv(int layer);
  // Stores the KV and attends. It writes the logits that the Selector needs to `evidence`.
  AttendedLayer attend(int layer, DeviceSpan<float> evidence);
  // Call it after the step's last layer. The counts are zero unless the step is sparse.
  BlockCounts finish(bool ends_chunk) {
    return is_sparse_ ? sparse_.finish(ends_chunk) : BlockCounts{};
  }

  // The span's pages on this rank.
  DeviceSpan<const AttentionPage> pages_of(const SpanLayout& span) const {
    return tables_.front().pages().subspan(span.first_page, span.num_pages);
  }

 private:
  KvRows kv_of(int layer) const { return pool_.layer(parts_.forward.config().place_of(layer)); }
  KvRows travelling_kv() const;
  void copy_travelling_kv(int layer);
  void attend_locally(int layer, size_t part, DeviceSpan<float> evidence);
  void in_ring(const std::function<void()>& enqueue);

  StepParts parts_;
  PageStream& stream_;
  const HeadShape& heads_ = parts_.forward.config().heads;
  const PagePool& pool_ = parts_.store.pool();
  const StepLayout* layout_ = nullptr;
  bool is_sparse_ = false;
  SparseAttention sparse_{parts_, stream_};
  Relay relay_{parts_.device, parts_.communicator, parts_.timeline};

  std::vector<StepTables> tables_;  // for each of the layout's parts
  StepTables shared_tables_{parts_.device};
  DeviceArray<int64_t> local_kv_offsets_{parts_.device}, travelling_kv_offsets_{parts_.device};
  DeviceArray<KvMove> travelling_kv_moves_{parts_.device};
  DeviceArray<float> gathered_{parts_.device}, partials_{parts_.device};
};

}  // namespace sfi
