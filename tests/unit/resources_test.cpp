#include "cli/resources.h"

#include "tests/support/checks.h"

namespace sfi::test {
namespace {

TEST(HostShare, UnboundRanksSplitTheCoresAndBoundOnesKeepTheirs) {
  const std::vector<Placement> placements{
      {"a", {0, 1, 2, 3}}, {"b", {0, 1}}, {"a", {0, 1, 2, 3}}, {"b", {2, 3}}};
  EXPECT_EQ(HostShare(placements, 2).local_rank, 1);
  EXPECT_EQ(HostShare(placements, 1).local_rank, 0);
  EXPECT_EQ(HostShare(placements, 2).default_threads(4, std::nullopt), 2);
  EXPECT_EQ(HostShare(placements, 3).default_threads(2, std::nullopt), 2);
}

TEST(HostShare, RanksShareTheQuota) {
  const HostShare share({{"a", {0, 1}}, {"a", {0, 1}}}, 0);
  EXPECT_EQ(share.default_threads(64, 6.5), 3);
  EXPECT_EQ(share.default_threads(64, 0.5), 1);
}

TEST(ChooseGpu, RanksTakeDifferentGpusWhicheverTheySee) {
  EXPECT_EQ(choose_gpu({{"a", "b"}, {"a", "b"}}, 1), 1);
  EXPECT_EQ(choose_gpu({{"a"}, {"b"}}, 1), 0);
  EXPECT_EQ(choose_gpu({{"a", "b"}, {"a", "b"}, {"c", "d"}, {"c", "d"}}, 3), 1);
  EXPECT_EQ(choose_gpu({{"a"}, {"a"}}, 1), std::nullopt);
}

}  // namespace
}  // namespace sfi::test
