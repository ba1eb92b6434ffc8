#pragma once

#include <vector>

#include "kernels/device_array.h"

namespace sfi {

// A sequence's last selection with its scores, [lists][budget], on its decoding rank's device.
using KeptSelection = DeviceArray<RankedCandidate>;

// Keeps the selections' memory of sequences that have ended, for those that start. To free or
// allocate it would make a GPU wait, and record its fast steps again.
class SpareSelections {
 public:
  explicit SpareSelections(Device& device) : device_(device) {}

  // It is empty.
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
