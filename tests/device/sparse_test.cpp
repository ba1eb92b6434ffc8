#include "measure/check/sparse_trial.h"
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

class SparseOps : public DeviceTest {
 protected:
  testing::AssertionResult agrees(const HeadShape& heads, BlockPlaces places, float threshold = 1) {
    places.num_kv_heads = heads.num_kv_heads;
    return matches_plain(
        [&](Bench& bench) { return try_sparse_kernels(*bench, heads, places, threshold); });
  }
};

TEST_P(SparseOps, TwoRunsChooseForEachKvHead) {
  EXPECT_TRUE(agrees({2, 2, 64}, {.first_run = 3, .num_runs = 2}));
}

TEST_P(SparseOps, TakesInt8AndOtherRanksPages) {
  EXPECT_TRUE(agrees({3, 1, 128, KvType::int8},
                     {.first_run = 8, .num_runs = 1, .first_own = 1, .num_ranks = 3}));
}

TEST_P(SparseOps, TakesHeadsOf256) {
  if (!Bench(GetParam())->takes_head_size(256)) GTEST_SKIP() << "too little shared memory";
  EXPECT_TRUE(agrees({1, 1, 256}, {.first_run = 3, .num_runs = 1}));
}

TEST_P(SparseOps, SkipsLongStretchesAndFillsASecondSummary) {
  EXPECT_TRUE(agrees({1, 1, 64}, {.first_run = 134, .num_runs = 1, .num_ranks = 2}, 1.5));
}

TEST_P(SparseOps, ARankMayHaveNoCandidateOrNoPage) {
  EXPECT_TRUE(agrees({1, 1, 64}, {.first_run = 5, .num_runs = 1, .first_own = 4, .num_ranks = 8}));
  EXPECT_TRUE(agrees({1, 1, 64}, {.first_run = 5, .num_runs = 1, .first_own = 7, .num_ranks = 8}));
}

TEST_P(SparseOps, KeepsTheFirstBlockTheLastTwoPagesAndWhatReachesTheLesserStandard) {
  Bench bench(GetParam());
  const BlockPlaces places{.first_run = 4, .num_runs = 1, .num_ranks = 2, .num_kv_heads = 1};
  std::vector<float> scores{0, 3, 2, 2.25F, 0, 1, 0, 0};
  scores.resize(places.line_size());
  const auto chosen = [&](int32_t run_queries) {
    const ChooseBlocksArgs args{places,
                                bench.put(scores),
                                bench.put<float>({3, 4}),
                                0.25F,
                                run_queries,
                                bench.room<BlockUse>(places.line_size()),
                                bench.room<int32_t>(1)};
    bench->choose_blocks(args);
    const std::vector<BlockUse> uses = bench.get(args.uses);
    EXPECT_EQ(bench.get(args.num_whole)[0], std::ranges::count(uses, BlockUse::whole));
    std::string letters;
    for (const BlockUse use : std::span(uses).first(13)) letters += "-wm"[static_cast<int>(use)];
    return letters;
  };
  EXPECT_EQ(chosen(1024), "wwmwmmmmwwww-");
  EXPECT_EQ(chosen(12 * 16), "wwwwmwmmwwww-");
}

SFI_FOR_EVERY_DEVICE(SparseOps);

}  // namespace
}  // namespace sfi::test
