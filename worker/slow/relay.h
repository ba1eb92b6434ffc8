#pragma once

#include <array>
#include <functional>

#include "worker/slow/step_layout.h"
#include "worker/timeline.h"

namespace sfi {

// Pipelined ring attention for one layer, used when a step has many rows and the device can overlap
// transfers with computation.
//
// Each rank's queries go round the ring as one block, and a rank attends to one block while the
// next is in transit. A block's partial results follow two hops behind, and each rank merges its
// own into them until they reach their owner. Queries and outputs travel in bf16.
class Relay {
 public:
  struct Layer {
    const HeadShape& heads;
    const StepLayout& layout;
    DeviceSpan<float> gathered, partials;
    // Called once the other ranks' new KV is in `gathered`, before any attention is queued.
    std::function<void()> on_kv;
    // Attends over this rank's pages for `owner`'s rows, and writes their partial results.
    std::function<void(int owner)> attend;
  };

  Relay(Device& device, Communicator& ring, Timeline& timeline)
      : device_(device), ring_(ring), timeline_(timeline) {}

  // Afterwards `partials` holds attention over all ranks' pages for this rank's own rows.
  void run(const Layer& layer);

 private:
  // What a rank holds after a hop: the queries just received, and the previous block's results.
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
