#pragma once

#include <vector>

#include "kernels/device_array.h"

namespace sfi {

// A sequence's last selection with its scores, [lists][budget], on its decoding rank's device.
using KeptSelection = DeviceArray<RankedCandidate>;

// Reuses the selection buffers of ended sequences for new ones. Freeing or allocating a buffer
// would make a GPU wait, and record its CUDA graphs again.
class SpareSelections {
 public:
  explicit SpareSelections(Device& device) : device_(device) {}

  // Returns a selection of size 0, which may have capacity left from an earlier use.
  KeptSelection take() {
    if (spare_.empty()) return KeptSelection(device_);
    KeptSelection taken = std::move(spare_.back());
    spare_.pop_back();
    taken.resize(0);
    return taken;
  }

  void give_back(KeptSelection selection) {
    constexpr int64_t kMostKeptBytes = 8 * kMiB;  // an unusual budget must not hold memory for good
    if (selection.span().size_bytes() <= kMostKeptBytes) spare_.push_back(std::move(selection));
  }

 private:
  Device& device_;
  std::vector<KeptSelection> spare_;
};

}  // namespace sfi
