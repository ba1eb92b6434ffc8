#include "comm/communicator.h"

#include "comm/wire.h"
#include "common/random.h"
#include "common/sizes.h"

namespace sfi {

Blocks Blocks::equal(int num_ranks, int64_t size) {
  Blocks blocks;
  for (int rank = 0; rank < num_ranks; ++rank) blocks.add(size);
  return blocks;
}

int64_t Blocks::largest() const {
  int64_t most = 0;
  for (int rank = 0; rank < std::ssize(starts); ++rank) most = std::max(most, size(rank));
  return most;
}

Blocks Blocks::times(int64_t factor) const {
  Blocks scaled = *this;
  for (int64_t& start : scaled.starts) start *= factor;
  for (int64_t& end : scaled.ends) end *= factor;
  return scaled;
}

// `sfi check` times both routes; docs/scaling.md has the figures behind this size.
LinkRoute route_for(int num_ranks, int64_t block_bytes) {
  constexpr int64_t kMostDirectBytes = 32 * kKiB;
  return num_ranks > 2 && block_bytes <= kMostDirectBytes ? LinkRoute::direct : LinkRoute::ring;
}

Communicator::Communicator(Device& device, ControlChannel& control,
                           std::shared_ptr<TensorTransport> transport, const Split& split)
    : device_(device),
      ring_(Mesh(control.hosts(), split).ring_of(control.rank())),
      index_(static_cast<int>(std::ranges::find(ring_, control.rank()) - ring_.begin())),
      transport_(std::move(transport)),
      incoming_(device) {
  tuning_ = std::ranges::min(wire::all_gather(control, device.tuning()), {},
                             &DeviceTuning::evidence_bytes_per_pass);
}

void Communicator::pass(ConstDeviceBytes to_next, DeviceBytes from_previous) {
  if (to_next.empty() && from_previous.empty()) return;
  traffic_.ring_bytes += to_next.size();
  traffic_.num_messages += int{!to_next.empty()};
  transport_->pass({ring_[before(rank(), size() - 1)], ring_[before(rank(), 1)]}, to_next,
                   from_previous);
}

void Communicator::transfer(std::span<const Transfer> sends, std::span<const Transfer> receives,
                            int64_t& num_bytes) {
  if (sends.empty() && receives.empty()) return;
  for (const Transfer& send : sends) num_bytes += send.bytes.size();
  traffic_.num_messages += std::ssize(sends);
  const auto to_job_ranks = [&](std::span<const Transfer> transfers) {
    std::vector<Transfer> all(transfers.begin(), transfers.end());
    for (Transfer& each : all) each.peer = ring_[each.peer];
    return all;
  };
  transport_->exchange(to_job_ranks(sends), to_job_ranks(receives));
}

void Communicator::all_gather_bytes(DeviceBytes buffer, const Blocks& blocks,
                                    std::optional<LinkRoute> route) {
  if (route.value_or(route_for(size(), blocks.largest())) == LinkRoute::direct) {
    spread(buffer, blocks, std::nullopt);
    return;
  }
  // At hop h a rank forwards the block that started h ranks before it.
  for (int hop = 0; hop + 1 < size(); ++hop)
    pass(blocks.of(buffer, before(rank(), hop)), blocks.of(buffer, before(rank(), hop + 1)));
}

void Communicator::pass_and_spread(DeviceBytes to_next, DeviceBytes from_previous,
                                   DeviceBytes buffer, const Blocks& blocks) {
  spread(buffer, blocks, std::nullopt, {{before(rank(), size() - 1), to_next}},
         {{before(rank(), 1), from_previous}});
}

void Communicator::spread(DeviceBytes buffer, const Blocks& blocks, std::optional<int> only_to,
                          std::vector<Transfer> sends, std::vector<Transfer> receives) {
  for (int steps = 1; steps < size(); ++steps) {
    const int peer = before(rank(), steps);
    if (only_to.value_or(peer) == peer && blocks.size(rank()) > 0)
      sends.push_back({peer, blocks.of(buffer, rank())});
    if (only_to.value_or(rank()) == rank() && blocks.size(peer) > 0)
      receives.push_back({peer, blocks.of(buffer, peer)});
  }
  transfer(sends, receives, traffic_.ring_bytes);
}

// The owner merges in the ring's order.
void Communicator::merge_directly(const HeadShape& heads, DeviceSpan<float> partials,
                                  const Blocks& blocks) {
  const DeviceSpan<float> own = blocks.of(partials, rank());
  const DeviceSpan<float> incoming = incoming_.resize(own.size() * (size() - 1));
  const auto part = [&](int steps) {
    return steps == size() ? own : incoming.subspan((steps - 1) * own.size(), own.size());
  };
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int steps = 1; steps < size(); ++steps) {
    const int peer = (rank() + steps) % size();
    if (blocks.size(peer) > 0) sends.push_back({peer, blocks.of(partials, peer).as<std::byte>()});
    if (!own.empty()) receives.push_back({peer, part(steps).as<std::byte>()});
  }
  transfer(sends, receives, traffic_.ring_bytes);
  for (int steps = 1; steps < size() && !own.empty(); ++steps)
    device_.merge({heads, part(steps), part(steps + 1)});
}

void Communicator::merge_partials(const HeadShape& heads, DeviceSpan<float> partials,
                                  const Blocks& rows, std::optional<LinkRoute> route) {
  const Blocks blocks = rows.times(partial_size(heads));
  if (route.value_or(route_for(size(), blocks.largest() * sizeof(float))) == LinkRoute::direct) {
    merge_directly(heads, partials, blocks);
    return;
  }
  // A block starts at the rank after its owner, and each rank on the way adds its own part.
  for (int hop = 0; hop + 1 < size(); ++hop) {
    const DeviceSpan<float> own = blocks.of(partials, before(rank(), hop + 2));
    const DeviceSpan<float> incoming = incoming_.resize(own.size());
    pass(blocks.of(partials, before(rank(), hop + 1)).as<const std::byte>(),
         incoming.as<std::byte>());
    if (!own.empty()) device_.merge({heads, incoming, own});
  }
}

void Communicator::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
  transfer(sends, receives, traffic_.gather_bytes);
}

void Communicator::verify() {
  constexpr int64_t kWords = 8192;  // past the size where transports change protocol
  const Blocks blocks = Blocks::equal(size(), kWords);
  std::vector<uint64_t> expected(blocks.total());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = random_bits(0, i);
  std::vector<uint64_t> own(blocks.total());
  std::copy_n(expected.begin() + blocks.starts[rank()], kWords,
              own.begin() + blocks.starts[rank()]);

  DeviceArray<uint64_t> array(device_);
  const DeviceSpan<uint64_t> buffer = array.assign(own);
  all_gather(buffer, blocks, LinkRoute::ring);
  const bool ring_works = download(device_, buffer) == expected;

  upload(device_, own, buffer);
  all_gather(buffer, blocks, LinkRoute::direct);
  if (!ring_works || download(device_, buffer) != expected) {
    refuse(
        "a trial {} arrived damaged: choose another transport, for example with `mpirun --mca "
        "pml ob1 --mca btl self,tcp -x UCX_TLS=tcp,self`",
        ring_works ? "direct message" : "lap of the ring");
  }
}

}  // namespace sfi
