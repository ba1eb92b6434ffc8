#pragma once

#include <string>
#include <vector>

#include "kvstore/tier_sizes.h"
#include "worker/options.h"

namespace sfi {

// What each rank's tiers hold, as `sfi plan` and a starting server both state it.
struct KvBudget {
  ByTier pages, bytes;
  ByTier stream_bytes;  // the stream's buffers, which are not part of the tiers
  // The longest sequence that the ranks hold together, whatever the checkpoint's limit.
  int64_t longest_in_device = 0, longest = 0;
  // Of windowed or DeltaNet layers: see StateLayout.
  int64_t state_bytes = 0, saved_state_bytes = 0, state_interval = 0;

  KvBudget(const ModelConfig& config, int num_ranks, const ByTier& tier_pages,
           const SfiOptions& options);

  // The budget as lines for a person to read, without line breaks.
  std::vector<std::string> lines() const;
};

}  // namespace sfi
