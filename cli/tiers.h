// Sets up a rank's tiers. Every rank makes the same calls, and a failure on any is thrown on all.
#pragma once

#include "cli/resources.h"
#include "comm/control_channel.h"
#include "kvstore/page_store.h"
#include "measure/storage.h"

namespace sfi {

struct TierSettings {
  KvSizes sizes;
  std::optional<std::string> folder;
};

enum class Keeping : uint8_t {
  temporary,  // pages are deleted when the process ends
  kept,
  erasable,  // kept, and a client may ask to erase them
};

// Opens the folder for stored pages, or returns null if there is none. If a folder that the user
// chose cannot be used, it throws. If the `usual` one cannot, pages are temporary or stay in
// memory.
std::shared_ptr<KvFolder> take_kv_folder(ControlChannel& control, const TierSettings& settings,
                                         const std::filesystem::path& usual, Keeping keeping);

struct TierParts {
  ControlChannel& control;
  const Device& device;
  const HeldModel& model;
  const HostShare& share;
  std::shared_ptr<KvFolder> folder;
};

struct RankTiers {
  StoreSettings own;
  ByTier least;  // the smallest size of each tier over all ranks, which rank 0 plans with
};

// The device and host tiers get at most `most_useful` pages, unless `sizes` gives their size.
RankTiers choose_tiers(const TierParts& parts, const KvSizes& sizes, int64_t most_useful);

}  // namespace sfi
