#pragma once

#include "comm/communicator.h"

namespace sfi {

// Runs the Selector across ranks. Each rank scores its own pages, and the ranks make three
// exchanges whose sizes do not depend on the context's length.
class Selection {
 public:
  Selection(Device& device, Communicator& communicator)
      : device_(device), communicator_(communicator) {}

  // Every rank must call this. Only `decoding_rank` gets `selected`, which is [lists][budget] and
  // in order of position.
  void run(const SelectorArgs& args, int decoding_rank, DeviceSpan<RankedCandidate> selected);

 private:
  Device& device_;
  Communicator& communicator_;
  DeviceArray<float> lse_{device_};
  DeviceArray<SelectorSums> sums_{device_};
  DeviceArray<RankedCandidate> best_{device_};
};

}  // namespace sfi
