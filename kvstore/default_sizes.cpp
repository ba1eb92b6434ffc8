#include "kvstore/default_sizes.h"

namespace sfi {

ByTier choose_tier_pages(const PageLayout& layout, const KvSizes& sizes, const FreeSpace& free,
                         int64_t weight_bytes) {
  // A CPU's weights are mapped once for the host, and may be paged out.
  const int64_t cpu_bytes =
      std::max(free.host_bytes - weight_bytes, free.host_bytes / 4) / 2 / free.num_local_ranks;
  ByTier bytes{
      sizes.device.value_or(std::max<int64_t>(free.gpu_spare_bytes.value_or(cpu_bytes), 0)),
      sizes.host.value_or(free.gpu_spare_bytes ? free.host_bytes / 2 / free.num_local_ranks : 0),
      sizes.disk.value_or(free.disk_bytes / 10 / free.num_local_ranks)};
  if (!sizes.device) {
    const StreamBuffers buffers(layout, pages_within(layout, bytes));
    bytes.device = std::max<int64_t>(bytes.device - buffers.bytes.device, 0);
  }
  return pages_within(layout, bytes);
}

}  // namespace sfi
