#pragma once

#include "kvstore/page_pool.h"
#include "worker/sequence.h"

namespace sfi {

// A fast step's look beyond the support: it ranks the dropped tokens by the sequence's sketch, and
// attends to the best of them.
class Recall {
 public:
  Recall(Device& device, const PagePool& pool, const HeadShape& heads)
      : device_(device), pool_(pool), heads_(heads) {}

  // Uploads the tables for a step's rows. Returns a number below 2^32 that is the same for steps
  // whose calls of `add` are the same.
  int64_t prepare(std::span<const Sequence* const> rows);
  // Merges the recalled tokens into the results of `support`, a layer's attention.
  void add(int layer, const AttentionArgs& support);

 private:
  Device& device_;
  const PagePool& pool_;
  const HeadShape heads_;
  RecallLayer layer_;
  int64_t slice_rows_ = 0;
  DeviceArray<int64_t> pool_pages_{device_};
  DeviceArray<RecallRow> rows_{device_};
  DeviceArray<RankedCandidate> chosen_{device_};
};

}  // namespace sfi
