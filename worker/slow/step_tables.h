#pragma once

#include <optional>

#include "worker/attention_tables.h"

namespace sfi {

// A page's offset says where it is: in the pool if it is not negative, and else in the stream.
constexpr int64_t offset_of_streamed(int64_t index) { return -1 - index; }
constexpr std::optional<int64_t> index_in_stream(int64_t offset) {
  return offset < 0 ? std::optional(-1 - offset) : std::nullopt;
}

// One attention call of a slow step, cut into a call for its pages in the pool and one for each
// batch of the stream. Every layer uses the same tables.
class StepTables {
 public:
  explicit StepTables(Device& device) : tables_(device) {}

  // A batch has `batch_blocks` blocks of `block_size`.
  void upload(const AttentionTables& whole, int64_t batch_blocks, int64_t block_size);

  // As they were given.
  DeviceSpan<const AttentionPage> pages() const { return all_.pages; }
  // It has every group, so it can start their rows' results.
  AttentionArgs in_pool() const { return call(0); }
  // It may have no groups.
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
