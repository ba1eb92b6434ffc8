#include <numeric>

#include "common/machine.h"
#include "tests/comm/world.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {
namespace {

// Sizes from empty to past every transport's eager limit; the same on all ranks.
Blocks random_blocks(int num_ranks, uint64_t seed, int32_t largest) {
  Random random(seed);
  Blocks blocks;
  for (int rank = 0; rank < num_ranks; ++rank) {
    blocks.add(random.chance(0.3) ? 0 : random.between(1, random.chance(0.5) ? 3 : largest));
  }
  return blocks;
}

// Each element is its own index, but -1 outside `rank`'s block.
std::vector<int32_t> own_block(const Blocks& blocks, int rank) {
  std::vector<int32_t> values(blocks.total(), -1);
  std::iota(values.begin() + blocks.starts[rank], values.begin() + blocks.ends[rank],
            blocks.starts[rank]);
  return values;
}

std::vector<int32_t> all_blocks(const Blocks& blocks) {
  return own_block(Blocks::equal(1, blocks.total()), 0);
}

int64_t sum_over_ranks(ControlChannel& control, int64_t own) {
  int64_t sum = 0;
  for (const std::string& text : control.all_gather(std::to_string(own))) sum += std::stoll(text);
  return sum;
}

TEST(Communicator, PassesItsOwnTrial) {
  on_every_rank([](const Rank& rank) { EXPECT_NO_THROW(rank.communicator.verify()); });
}

TEST(Communicator, AllGatherSendsEachBlockOverAllLinksButOne) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    DeviceArray<int32_t> buffer(device);
    for (uint64_t seed = 0; seed < 12; ++seed) {
      const Blocks blocks = random_blocks(control.size(), seed, 100'000);
      const Traffic before = communicator.traffic();
      communicator.all_gather(buffer.assign(own_block(blocks, control.rank())), blocks,
                              seed % 2 == 0 ? LinkRoute::ring : LinkRoute::direct);
      device.synchronize();
      EXPECT_EQ(download(device, buffer.span()), all_blocks(blocks));
      EXPECT_EQ(sum_over_ranks(control, (communicator.traffic() - before).ring_bytes),
                blocks.total() * 4 * (control.size() - 1));
    }
  });
}

TEST(Communicator, WorkAsideFollowsWhatCameBeforeItAndPrecedesWhatFollowsItsJoin) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    const Blocks blocks = Blocks::equal(control.size(), 100);
    DeviceArray<int32_t> buffer(device);
    for (int repeat = 0; repeat < 20; ++repeat) {
      buffer.assign(own_block(blocks, control.rank()));
      device.join(device.run_aside([&] { rank.communicator.all_gather(buffer.span(), blocks); }));
      EXPECT_EQ(download(device, buffer.span()), all_blocks(blocks));
    }
  });
}

TEST(Communicator, AHopAndADirectAllGatherShareOneCall) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    if (control.size() == 1) return;
    const int previous = (control.rank() + control.size() - 1) % control.size();
    DeviceArray<int32_t> buffer(device), outgoing(device), incoming(device);
    for (uint64_t seed = 0; seed < 6; ++seed) {
      const Blocks blocks = random_blocks(control.size(), seed, 100'000);
      const Blocks passed = random_blocks(control.size(), seed + 10, 100'000);
      communicator.pass_and_spread(
          outgoing.assign(std::vector(passed.size(control.rank()), control.rank())).as<std::byte>(),
          incoming.resize(passed.size(previous)).as<std::byte>(),
          buffer.assign(own_block(blocks, control.rank())).as<std::byte>(),
          blocks.times(sizeof(int32_t)));
      device.synchronize();
      EXPECT_EQ(download(device, buffer.span()), all_blocks(blocks));
      EXPECT_THAT(download(device, incoming.span()), testing::Each(previous));
    }
  });
}

TEST(Communicator, CollectSendsEachBlockOnce) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    DeviceArray<int32_t> buffer(device);
    for (int seed = 0; seed < 12; ++seed) {
      const int root = seed % control.size();
      const Blocks blocks = random_blocks(control.size(), seed, 100'000);
      const Traffic before = communicator.traffic();
      communicator.collect(buffer.assign(own_block(blocks, control.rank())), blocks, root);
      device.synchronize();
      if (control.rank() == root) {
        EXPECT_EQ(download(device, buffer.span()), all_blocks(blocks));
      }
      EXPECT_EQ(sum_over_ranks(control, (communicator.traffic() - before).ring_bytes),
                (blocks.total() - blocks.size(root)) * 4);
    }
  });
}

TEST(Communicator, MergesPartialsAtTheirOwnersAlikeOnBothRoutes) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    const HeadShape heads{4, 2, 64};
    const int64_t size = partial_size(heads);
    DeviceArray<float> partials(device);
    DeviceArray<float> other(device);
    DeviceArray<float> expected(device);
    for (uint64_t seed = 0; seed < 8; ++seed) {
      const Blocks rows = random_blocks(control.size(), seed, 100);
      const auto part_of = [&](int owner) {
        return Random(seed * 100 + owner).floats(rows.total() * size);
      };
      const auto merged = [&](LinkRoute route) {
        rank.communicator.merge_partials(heads, partials.assign(part_of(rank.control.rank())), rows,
                                         route);
        return download(rank.device, rows.times(size).of(partials.span(), rank.control.rank()));
      };
      const std::vector<float> over_ring = merged(LinkRoute::ring);
      EXPECT_EQ(merged(LinkRoute::direct), over_ring);
      expected.assign(part_of(0));
      for (int owner = 1; owner < control.size(); ++owner) {
        device.merge({heads, other.assign(part_of(owner)), expected.span()});
      }
      device.synchronize();
      EXPECT_TRUE(all_near(
          over_ring, download(device, rows.times(size).of(expected.span(), control.rank())), 1e-5));
    }
  });
}

TEST(Communicator, DirectMessagesKeepTheirOrderAndNeedNoOtherRank) {
  on_every_rank([](const Rank& rank) {
    const auto& [device, control, communicator] = rank;
    const int last = control.size() - 1;
    if (last == 0 || (control.rank() != 0 && control.rank() != last)) return;
    DeviceArray<int32_t> buffer(device);
    for (const int32_t count : {300'000, 1, 0, 5000, 2}) {
      const std::vector<int32_t> values = Random(count).integers(count, 0, 1000);
      if (control.rank() == last) {
        const Transfer send{0, buffer.assign(values).as<std::byte>()};
        communicator.exchange({&send, 1}, {});
      } else {
        const Transfer receive{last, buffer.resize(count).as<std::byte>()};
        communicator.exchange({}, {&receive, 1});
        EXPECT_EQ(download(device, buffer.span()), values);
      }
    }
  });
}

TEST(Control, ALongMessageIsNotOvertaken) {
  on_every_rank([](const Rank& rank) {
    ControlChannel& control = rank.control;
    const std::vector<size_t> sizes{5'000'000, 0, 1, 70'000, 3};
    for (int peer = 0; control.rank() == 0 && peer < control.size(); ++peer) {
      for (const size_t size : sizes) control.send(peer, Mailbox::worker, std::string(size, 'x'));
    }
    for (const size_t size : sizes) {
      EXPECT_TRUE(control.receive(Mailbox::worker).bytes == std::string(size, 'x')) << size;
    }
  });
}

TEST(Control, EveryRankHearsOfOneRanksBadInput) {
  on_every_rank([](const Rank& rank) {
    ControlChannel& control = rank.control;
    const int last = control.size() - 1;
    const std::string message = refusal([&] {
      control.agree([&] {
        if (control.rank() == last) refuse("no such file");
      });
    });
    EXPECT_EQ(message, last == 0 ? "no such file"
                                 : fmt::format("on rank {} ({}): no such file", last, host_name()));
  });
}

}  // namespace
}  // namespace sfi::test
