#pragma once

#include <array>
#include <functional>

#include "worker/slow/step_layout.h"
#include "worker/timeline.h"

namespace sfi {

// One layer's attention over the ring, for a step with many rows on a device whose transfers
// overlap its work.
//
// Each rank's queries go round as one block, and every rank attends to a block while the next is on
// its way. A block's partial results follow it two hops behind, in the same messages, and gather
// each rank's share until they reach their owner. Queries and outputs travel in bf16.
class Relay {
 public:
  struct Layer {
    const HeadShape& heads;
    const StepLayout& layout;
    DeviceSpan<float> gathered, partials;
    // The travelling KV is in `gathered`, and no attention has been queued.
    std::function<void()> on_kv;
    // Writes the partial results of that rank's rows.
    std::function<void(int owner)> attend;
  };

  Relay(Device& device, Communicator& ring, Timeline& timeline)
      : device_(device), ring_(ring), timeline_(timeline) {}

  // Afterwards this rank's own rows in `partials` are over all ranks' pages.
  void run(const Layer& layer);

 private:
  // What a rank holds after a hop: the queries that came, then the results for the block before.
  struct Message {
    PackArgs queries, results;
    DeviceBytes bytes;
  };

  int owner_at(int hop) const { return (ring_.rank() + 2 * ring_.size() - hop) % ring_.size(); }
  Message message_at(const Layer& layer, int hop) const;
  Aside start_hop(const Layer& layer, int hop);

  Device& device_;
  Communicator& ring_;
  Timeline& timeline_;
  std::array<DeviceArray<std::byte>, 2> buffers_{DeviceArray<std::byte>(device_),
                                                 DeviceArray<std::byte>(device_)};
  DeviceArray<float> incoming_{device_};
};

}  // namespace sfi
