// How a model and the ranks are divided into groups.
#include "comm/mesh.h"
#include "coordinator/engine/default_split.h"
#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const ModelOutline& seventy_billion() {
  static const ModelOutline model{{.hidden_size = 8192,
                                   .vocab_size = 128256,
                                   .heads = {64, 8, 128},
                                   .layers = std::vector(80, LayerSpec{.mlp = MlpSpec{28672}}),
                                   .rotary = {.max_positions = 1 << 17}}};
  return model;
}

TEST(Splits, EachElementIsOnOneMemberButForSharedHeadsNormsAndRouters) {
  const Checkpoint model = TinyCheckpoint(tiny_experts({{"moe_intermediate_size", 40}})).load();
  for (const Split& split : Split::all_of(model.config(), 2 * 3 * 4 * 5 * 7 * 3)) {
    const std::vector<TensorSpec> whole = list_tensors(model.config());
    std::vector<int64_t> sizes(whole.size());
    for (int member = 0; member < split.group_size; ++member) {
      const Share share{split, member};
      const std::vector<TensorSpec> own = list_tensors(share.cut(model.config()));
      const OwnWeights weights = model.own_weights({share});
      for (size_t i = 0; i < whole.size(); ++i) {
        const HostTensor& values = weights.weights().tensors[i].values;
        ASSERT_EQ(std::pair(values.rows, values.columns), std::pair(own[i].rows, own[i].columns));
        ASSERT_GT(own[i].size(), 0);
        sizes[i] += own[i].size();
      }
    }
    for (size_t i = 0; i < whole.size(); ++i) {
      const Role role = whole[i].role;
      int copies = role >= Role::query && role <= Role::output ? split.num_sharers() : 1;
      if (whole[i].is_vector() || role == Role::router) copies = split.group_size;
      EXPECT_EQ(sizes[i], copies * whole[i].size());
    }
  }
}

TEST(Splits, ASizeThatCannotWorkIsRefusedWithThoseThatDo) {
  EXPECT_THAT(refusal([] { Split::required(tiny_model().config(), 6, 4); }),
              HasSubstr("choose one of 1, 2, 3, 6"));
  EXPECT_THAT(refusal([] { Split::required(tiny_model().config(), 12, 12); }),
              HasSubstr("the values that work are 1, 2, 3, 4, 6"));
}

TEST(Splits, GroupsStayWithinAHostWhereTheyCan) {
  const Hosts hosts{"a", "a", "a", "b", "b", "c", "c", "c"};
  const Mesh mesh(hosts, {2, 2});
  EXPECT_THAT(mesh.members_of(1), ElementsAre(3, 4));
  EXPECT_THAT(mesh.members_of(3), ElementsAre(2, 7));
  EXPECT_EQ(mesh.count_spread_groups(hosts), 1);
  EXPECT_THAT(mesh.ring_of(4), ElementsAre(1, 4, 6, 7));
  EXPECT_EQ(mesh.ring_index_of(7), 3);
}

TEST(Splits, MembersThatShareHeadsAreNeighboursInOneRing) {
  const Mesh mesh(Hosts(8, "a"), {4, 2});
  EXPECT_THAT(mesh.ring_of(5), ElementsAre(1, 3, 5, 7));
  EXPECT_EQ(mesh.sharers_of(5).first, 2);
  EXPECT_EQ(mesh.sharers_of(5).count, 2);
}

TEST(Splits, TheDefaultIsTheSmallestGroupWithUsefulRoom) {
  const auto choose = [](int num_ranks, RankRoom room, std::optional<int64_t> kv_bytes = {}) {
    return choose_split(seventy_billion(), num_ranks, {&room, 1}, kv_bytes);
  };
  EXPECT_EQ(choose(8, {160 * kGiB}).split.group_size, 1);
  // Whole weights fit here too, but leave less than the 1.25 GiB that 32,768 tokens take.
  EXPECT_EQ(choose(8, {132 * kGiB}).split.group_size, 2);
  EXPECT_EQ(choose(8, {71 * kGiB}).split.group_size, 4);
  EXPECT_EQ(choose(2, {71 * kGiB}).split.group_size, 2);
  EXPECT_EQ(choose(8, {71 * kGiB}, 2 * kGiB).split.group_size, 2);
  EXPECT_EQ(choose(8, {20 * kGiB, 8}).split.group_size, 1) << "a CPU's ranks share the mapping";
  // The stream's buffers and the working set count too.
  EXPECT_EQ(choose(64, {132 * kGiB}).split.group_size, 2);
  const RankRoom h100 = RankRoom::of({79 * kGiB, 79 * kGiB});
  EXPECT_EQ(choose(8, h100, 56 * kGiB).split.group_size, 8) << "--kv-device may take the reserve";
  EXPECT_EQ(choose(8, RankRoom::of({140 * kGiB, 140 * kGiB}), 6 * kGiB).split.group_size, 1);
  const SplitChoice none = choose(1, {71 * kGiB});
  EXPECT_FALSE(none.fits);
  EXPECT_EQ(none.reason,
            "the weights take 131.4 GiB, and a rank has 71.0 GiB for weights and KV: split them "
            "over 2 such ranks, or use --weight-dtype int8");
}

}  // namespace
}  // namespace sfi::test
