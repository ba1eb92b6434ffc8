#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/control_channel.h"
#include "comm/mesh.h"
#include "comm/transport.h"
#include "kernels/device_array.h"

namespace sfi {

// What this rank has sent.
struct Traffic {
  int64_t ring_bytes = 0;    // in collective operations, over the ring or directly
  int64_t gather_bytes = 0;  // by `exchange`
  int64_t num_messages = 0;

  Traffic& operator+=(const Traffic& other) {
    ring_bytes += other.ring_bytes;
    gather_bytes += other.gather_bytes;
    num_messages += other.num_messages;
    return *this;
  }
  Traffic operator-(const Traffic& other) const {
    return {ring_bytes - other.ring_bytes, gather_bytes - other.gather_bytes,
            num_messages - other.num_messages};
  }
};

// Divides a buffer into one block per rank: rank r has [starts[r], ends[r]). The blocks are in rank
// order, and may have gaps between them.
struct Blocks {
  std::vector<int64_t> starts, ends;

  static Blocks equal(int num_ranks, int64_t size);
  void add(int64_t size) { add_at(total(), size); }
  void add_at(int64_t start, int64_t size) {
    starts.push_back(start);
    ends.push_back(start + size);
  }
  int64_t size(int rank) const { return ends[rank] - starts[rank]; }
  int64_t largest() const;
  int64_t total() const { return ends.empty() ? 0 : ends.back(); }
  Blocks times(int64_t factor) const;

  template <typename T>
  DeviceSpan<T> of(DeviceSpan<T> buffer, int rank) const {
    return buffer.subspan(starts[rank], size(rank));
  }
};

// How a collective operation travels. Both routes send as many bytes and give identical results.
// The ring needs a hop for each rank, but sends a block out of each host only once.
enum class LinkRoute : uint8_t { ring, direct };

LinkRoute route_for(int num_ranks, int64_t block_bytes);

// Collective operations on tensors, within this rank's ring: a "rank" here is a ring index (see
// Mesh). All ranks must call them in the same order, with the same blocks. They are queued like
// device operations. Only the worker's thread may call them.
class Communicator {
 public:
  Communicator(Device& device, ControlChannel& control, std::shared_ptr<TensorTransport> transport,
               const Split& split = {});

  int rank() const { return index_; }
  int size() const { return static_cast<int>(ring_.size()); }
  const Traffic& traffic() const { return traffic_; }
  // That of the smallest device. All ranks must divide a step alike, or their exchanges would
  // differ.
  const DeviceTuning& tuning() const { return tuning_; }

  // Gives every rank every block. Each block crosses size - 1 links.
  template <typename T>
  void all_gather(DeviceSpan<T> buffer, const Blocks& blocks,
                  std::optional<LinkRoute> route = std::nullopt) {
    all_gather_bytes(buffer.template as<std::byte>(), blocks.times(sizeof(T)), route);
  }

  // Gives `root` every block. It sends directly, since a ring would not lessen what `root`
  // receives.
  template <typename T>
  void collect(DeviceSpan<T> buffer, const Blocks& blocks, int root) {
    spread(buffer.template as<std::byte>(), blocks.times(sizeof(T)), root);
  }

  // Every rank holds partial results for all `rows`; afterwards each rank's own block is the merge
  // of everyone's. Each block crosses size - 1 links, ending at its owner.
  void merge_partials(const HeadShape& heads, DeviceSpan<float> partials, const Blocks& rows,
                      std::optional<LinkRoute> route = std::nullopt);

  // Sends to the next rank in the ring, and receives from the previous one.
  void pass(ConstDeviceBytes to_next, DeviceBytes from_previous);
  // Does `pass` and a direct `all_gather` of `buffer` in one exchange.
  void pass_and_spread(DeviceBytes to_next, DeviceBytes from_previous, DeviceBytes buffer,
                       const Blocks& blocks);

  // Direct messages, between just the ranks concerned.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives);

  // Tries the ring and every direct link. Throws InputError if bytes arrive changed.
  void verify();

 private:
  int before(int rank, int steps) const { return (rank + size() - steps % size()) % size(); }
  void transfer(std::span<const Transfer> sends, std::span<const Transfer> receives,
                int64_t& num_bytes);
  void all_gather_bytes(DeviceBytes buffer, const Blocks& blocks, std::optional<LinkRoute> route);
  // Sends this rank's block to all others, or to `only_to`. `sends` and `receives` go along.
  void spread(DeviceBytes buffer, const Blocks& blocks, std::optional<int> only_to,
              std::vector<Transfer> sends = {}, std::vector<Transfer> receives = {});
  void merge_directly(const HeadShape& heads, DeviceSpan<float> partials, const Blocks& blocks);

  Device& device_;
  std::vector<int> ring_;  // the job's ranks, by ring index
  int index_;
  std::shared_ptr<TensorTransport> transport_;
  DeviceArray<float> incoming_;
  Traffic traffic_;
  DeviceTuning tuning_;
};

}  // namespace sfi
