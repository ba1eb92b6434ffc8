#include "cli/tiers.h"

#include "comm/wire.h"
#include "common/log.h"
#include "common/machine.h"

namespace sfi {
namespace {

// The default tier sizes under a `ulimit` that leaves `room` bytes of address space. The limit is
// per rank. A CPU's weights are mapped already; a GPU's weights and pages still need address space.
ByTier mappable_pages(const PageLayout& layout, const KvSizes& sizes, FreeSpace free, int64_t room,
                      int64_t weight_bytes) {
  room -= sizes.device.value_or(0) + sizes.host.value_or(0);
  if (free.gpu_spare_bytes) room -= weight_bytes;
  free.host_bytes = std::max<int64_t>(room, 0);
  free.num_local_ranks = 1;
  if (free.gpu_spare_bytes) {
    free.host_bytes /= 2;
    free.gpu_spare_bytes = free.host_bytes;
  }
  return choose_tier_pages(layout, sizes, free, 0);
}

// Chooses this rank's tier sizes. Space taken by stored pages counts as free, and the default disk
// size is never less than that, so a restart loses no pages.
ByTier own_pages(const TierParts& parts, KvSizes sizes, int64_t most_useful) {
  const int64_t weight_bytes = parts.model.weights.total_bytes();
  const PageLayout layout(parts.model.config);
  const int64_t stored = parts.folder ? parts.folder->other_bytes() : 0;
  FreeSpace free{.host_bytes = available_memory_bytes(),
                 .num_local_ranks = parts.share.num_local_ranks};
  if (const std::optional<GpuMemory> memory = parts.device.own_memory()) {
    free.gpu_spare_bytes = memory->spare_bytes() - weight_bytes;
    if (!sizes.device && free.gpu_spare_bytes <= 0) {
      refuse(
          "the weights take {} and the GPU has {} free, which leaves no room for KV: free the GPU "
          "of other programs, raise --tensor-parallel, or try --weight-dtype int8",
          format_bytes(weight_bytes), format_bytes(memory->free_bytes));
    }
  }
  if (parts.folder) {
    free.disk_bytes = parts.folder->free_bytes() + stored * free.num_local_ranks;
  } else {
    sizes.disk = 0;
  }
  ByTier pages = choose_tier_pages(layout, sizes, free, weight_bytes);
  const std::optional<int64_t> room = mappable_bytes();
  const ByTier most = room ? mappable_pages(layout, sizes, free, *room, weight_bytes) : pages;
  if (!sizes.device) pages.device = std::min({pages.device, most.device, most_useful});
  if (!sizes.host) pages.host = std::min({pages.host, most.host, most_useful});
  if (!sizes.disk) pages.disk = std::max(pages.disk, ceil_div(stored, bytes_per_page(layout).disk));
  return pages;
}

// Opens an existing folder even with no disk tier, so that clients can erase earlier runs' pages.
std::shared_ptr<KvFolder> take_if_present(const std::filesystem::path& root,
                                          const ControlChannel& control) try {
  std::error_code error;
  if (!std::filesystem::exists(root, error)) return nullptr;
  return std::make_shared<KvFolder>(root, control.rank(), control.size());
} catch (const InputError&) {
  return nullptr;
}

}  // namespace

std::shared_ptr<KvFolder> take_kv_folder(ControlChannel& control, const TierSettings& settings,
                                         const std::filesystem::path& usual, Keeping keeping) {
  const std::filesystem::path root = settings.folder.value_or(usual);
  if (settings.sizes.disk == 0)
    return keeping == Keeping::erasable ? take_if_present(root, control) : nullptr;
  const bool is_kept = keeping != Keeping::temporary;
  std::shared_ptr<KvFolder> folder;
  try {
    control.agree([&] {
      folder = is_kept ? std::make_shared<KvFolder>(root, control.rank(), control.size())
                       : std::make_shared<KvFolder>(root);
      DirectFile::temporary(folder->path());
    });
  } catch (const InputError& error) {
    if (settings.folder || (!is_kept && settings.sizes.disk)) throw;
    if (control.rank() == 0) {
      log_info("{}: {}", is_kept ? "pages will not outlive this process" : "there is no disk tier",
               error.what());
    }
    folder.reset();
    return is_kept ? take_kv_folder(control, settings, usual, Keeping::temporary) : nullptr;
  }
  if (control.rank() == 0)
    log_info("pages {} in {}", is_kept ? "are kept" : "spill to a temporary file", root.string());
  return folder;
}

RankTiers choose_tiers(const TierParts& parts, const KvSizes& sizes, int64_t most_useful) {
  RankTiers tiers{{.disk = {.folder = parts.folder, .num_sharing = parts.share.num_local_ranks}}};
  ByTier& pages = tiers.own.pages;
  parts.control.agree([&] { pages = own_pages(parts, sizes, most_useful); });
  for (const Tier& tier : kTiers)
    tiers.least.*tier.count = std::ranges::min(wire::all_gather(parts.control, pages.*tier.count));
  pages.device = tiers.least.device;
  if (pages.device < 2) {
    refuse(
        "there is room for {} page(s) of KV on each rank, and two is the least: set --kv-device to "
        "more than {}. The default follows the free memory, the cgroup's limit and `ulimit -v`",
        pages.device, format_bytes(2 * PageLayout(parts.model.config).page_bytes()));
  }
  return tiers;
}

}  // namespace sfi
