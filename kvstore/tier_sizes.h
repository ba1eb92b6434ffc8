// What a rank's tiers hold, and what streaming between them takes besides.
#pragma once

#include <array>

#include "kvstore/page_layout.h"

namespace sfi {

// Pages or bytes.
struct ByTier {
  int64_t device = 0, host = 0, disk = 0;

  ByTier& operator+=(const ByTier& other) {
    device += other.device;
    host += other.host;
    disk += other.disk;
    return *this;
  }
};

struct Tier {
  const char* name;
  int64_t ByTier::* count;
};

inline constexpr std::array<Tier, 3> kTiers{
    {{"device", &ByTier::device}, {"host", &ByTier::host}, {"disk", &ByTier::disk}}};

// What one page takes in each tier.
ByTier bytes_per_page(const PageLayout& layout);
ByTier pages_within(const PageLayout& layout, const ByTier& bytes);

// How many pages tiers of these sizes can hold in all. One cold slot stays free, for swapping.
int64_t pool_pages(const ByTier& pages);

// The buffers for streaming cold pages, outside the tiers' budgets. Empty if there is no cold tier.
struct StreamBuffers {
  static constexpr int64_t kStreamReads = 4;  // batches on their way from the disk to the device
  static constexpr int64_t kOtherReads = 2;   // for the gather, and for pages that come back

  int64_t batch_blocks = 0;
  int64_t num_staged = 0;  // batches in device memory
  int64_t num_writes = 0;  // pages on their way to the disk
  ByTier bytes;

  StreamBuffers(const PageLayout& layout, const ByTier& pages);
};

}  // namespace sfi
