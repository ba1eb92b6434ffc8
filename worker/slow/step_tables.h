#pragma once

#include <optional>

#include "worker/attention_tables.h"

namespace sfi {

// A page offset of 0 or more is in the pool. A negative one encodes an index in the stream.
constexpr int64_t offset_of_streamed(int64_t index) { return -1 - index; }
constexpr std::optional<int64_t> index_in_stream(int64_t offset) {
  return offset < 0 ? std::optional(-1 - offset) : std::nullopt;
}

// Splits the tables of one attention call into a call for the pages in the pool and one for each
// batch of streamed pages. Every layer uses the same tables.
class StepTables {
 public:
  explicit StepTables(Device& device) : tables_(device) {}

  // Each batch of the stream holds `batch_blocks` blocks of `block_size`.
  void upload(const AttentionTables& whole, int64_t batch_blocks, int64_t block_size);

  // Begins with the pages of `whole`, at their original indexes.
  DeviceSpan<const AttentionPage> pages() const { return all_.pages; }
  // This call has every group, so it initialises all results. The batches then merge into them.
  AttentionArgs in_pool() const { return call(0); }
  // The result has no groups if no row reads that batch.
  AttentionArgs in_batch(int64_t batch) const { return call(batch + 1); }

 private:
  struct Call {
    int64_t first_group = 0, num_groups = 0;
    AttentionBounds bounds;
  };

  AttentionArgs call(size_t index) const;

  DeviceAttentionTables tables_;
  AttentionArgs all_;
  std::vector<Call> calls_;
};

}  // namespace sfi
