#pragma once

#include "comm/communicator.h"

namespace sfi {

// The Selector across ranks: each scores its own pages, with three exchanges whose size does not
// depend on the context.
class Selection {
 public:
  Selection(Device& device, Communicator& communicator)
      : device_(device), communicator_(communicator) {}

  // Every rank calls it. On `decoding_rank` it writes `selected`: [lists][budget], in order of
  // position.
  void run(const SelectorArgs& args, int decoding_rank, DeviceSpan<RankedCandidate> selected);

 private:
  Device& device_;
  Communicator& communicator_;
  DeviceArray<float> lse_{device_};
  DeviceArray<SelectorSums> sums_{device_};
  DeviceArray<RankedCandidate> best_{device_};
};

}  // namespace sfi
