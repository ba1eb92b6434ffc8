// Apart from the CUDA back end, so that a GPU can be planned for on a machine that has none.
#pragma once

#include <algorithm>

#include "common/sizes.h"

namespace sfi {

struct GpuMemory {
  int64_t free_bytes = 0, total_bytes = 0;

  // For activations, the Selector and NCCL.
  constexpr int64_t reserve() const { return std::max(total_bytes / 10, kGiB); }
  // What the weights and the KV may take by default. It may be negative.
  constexpr int64_t spare_bytes() const { return free_bytes - reserve(); }
};

}  // namespace sfi
