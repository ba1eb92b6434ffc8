#pragma once

#include <span>
#include <vector>

#include "kvstore/page_pool.h"
#include "worker/attention_tables.h"
#include "worker/forward.h"
#include "worker/recall.h"
#include "worker/sequence.h"

namespace sfi {

// Decodes one token for each sequence of a batch, attending only to their working sets and to what
// it recalls from their sketches. These lie
// on this rank, so a fast step never communicates.
class FastStep {
 public:
  FastStep(Device& device, Forward& forward, const PagePool& pool)
      : device_(device), forward_(forward), pool_(pool) {}

  std::vector<Sampled> run(std::span<Sequence* const> sequences);

 private:
  Device& device_;
  Forward& forward_;
  const PagePool& pool_;
  Recall recall_{device_, pool_, forward_.config().heads};
  DeviceAttentionTables tables_{device_};
  DeviceArray<int64_t> kv_offsets_{device_};
  DeviceArray<float> queries_{device_};
  DeviceArray<float> partials_{device_};
};

}  // namespace sfi
