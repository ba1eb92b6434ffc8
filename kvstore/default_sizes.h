// The sizes that a rank takes when no flag names them.
#pragma once

#include <optional>

#include "kvstore/tier_sizes.h"

namespace sfi {

// Bytes on each rank, as --kv-device, --kv-host and --kv-disk give them.
struct KvSizes {
  std::optional<int64_t> device, host, disk;

  bool operator==(const KvSizes& other) const = default;
};

// What a rank finds free before it loads the weights.
struct FreeSpace {
  std::optional<int64_t> gpu_spare_bytes;  // beside the weights; empty on a CPU
  int64_t host_bytes = 0, disk_bytes = 0;  // for all of the host's ranks
  int num_local_ranks = 1;
};

// A device budget that `sizes` leaves out also pays for the stream buffers.
ByTier choose_tier_pages(const PageLayout& layout, const KvSizes& sizes, const FreeSpace& free,
                         int64_t weight_bytes);

}  // namespace sfi
