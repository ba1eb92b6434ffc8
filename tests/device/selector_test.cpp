#include <limits>
#include <numeric>

#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

struct Trial {
  SelectorOptions options = kAuthorsSelector;
  int32_t num_kv_heads = 3, num_rows = 2;
  int32_t first = 4, end = 2900, budget = 100;
  int num_ranks = 1;
  double spread = 3;  // of the logits
  bool equal_norms = false;
};

constexpr int32_t kLayers = 2;

// One rank's pages. What is no candidate is NaN, and a value depends only on its place.
SelectorArgs shard(Bench& bench, const Trial& c, int rank) {
  std::vector<AttentionPage> pages;
  for (int32_t first = rank * kPageTokens; first < c.end + 40; first += c.num_ranks * kPageTokens) {
    pages.push_back({0, first, std::min(kPageTokens, c.end + 40 - first)});
  }
  SelectorArgs args{c.options,        {},      0,     kLayers, c.num_kv_heads, c.num_rows,
                    bench.put(pages), c.first, c.end, c.budget};
  std::vector<float> evidence;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    for (const AttentionPage& page : pages) {
      const std::vector<float> noise =
          Random(page.first_position + layer).floats(args.page_stride());
      for (int64_t i = 0; i < args.page_stride(); ++i) {
        const int64_t position = page.first_position + i % kPageTokens;
        const bool is_norm = i / kPageTokens % (c.num_rows + 1) == c.num_rows;
        const float value = is_norm ? std::exp(c.equal_norms ? 0 : noise[i])
                                    : static_cast<float>(c.spread) * noise[i];
        evidence.push_back(position >= c.first && position < c.end
                               ? value
                               : std::numeric_limits<float>::quiet_NaN());
      }
    }
    evidence.resize(evidence.size() + 64);
  }
  args.layer_stride = std::ssize(evidence) / kLayers;
  args.evidence = bench.put(evidence);
  return args;
}

struct Selected {
  std::vector<int32_t> positions;     // [lists][budget]
  std::vector<RankedCandidate> best;  // [ranks][lists][budget]
};

Selected select(const DeviceKind& kind, const Trial& c) {
  Bench bench(kind);
  std::vector<SelectorArgs> shards(c.num_ranks);
  for (int rank = 0; rank < c.num_ranks; ++rank) shards[rank] = shard(bench, c, rank);
  const int64_t lists = shards[0].num_lists();
  const auto lse = bench.room<float>(c.num_ranks * lists * c.num_rows);
  const auto sums = bench.room<SelectorSums>(c.num_ranks * lists);
  const auto best = bench.room<RankedCandidate>(c.num_ranks * lists * c.budget);
  const auto part = [&](auto all, int rank) {
    return all.subspan(all.size() / c.num_ranks * rank, all.size() / c.num_ranks);
  };
  for (int rank = 0; rank < c.num_ranks; ++rank) bench->sum_logits({shards[rank], part(lse, rank)});
  for (int rank = 0; rank < c.num_ranks; ++rank)
    bench->weigh_candidates({shards[rank], lse, part(sums, rank)});
  for (int rank = 0; rank < c.num_ranks; ++rank)
    bench->score_candidates({shards[rank], sums, part(best, rank)});
  const auto picked = bench.room<RankedCandidate>(lists * c.budget);
  bench->pick_candidates({best, lists, c.budget, picked});
  Selected selected{.best = bench.get(best)};
  std::ranges::transform(bench.get(picked), std::back_inserter(selected.positions), position_of);
  return selected;
}

// The same on one rank, with the KV heads divided among the members of a group.
std::vector<RankedCandidate> score_by_members(const DeviceKind& kind, const Trial& c,
                                              int num_members) {
  Bench bench(kind);
  const SelectorArgs whole = shard(bench, c, 0);
  const std::vector<float> evidence = bench.get(whole.evidence);
  std::vector<SelectorArgs> members(num_members, whole);
  const int64_t size = kLayers * whole.pages.size() * kPageTokens + 8;
  const auto head_sums = bench.room<float>(num_members * size);
  for (int member = 0; SelectorArgs & args : members) {
    args.num_kv_heads /= num_members;
    args.layer_stride = whole.pages.size() * args.page_stride();
    std::vector<float> own;
    for (int64_t i = 0; i < kLayers * whole.pages.size(); ++i) {
      const float* first =
          &evidence[i / whole.pages.size() * whole.layer_stride +
                    i % whole.pages.size() * whole.page_stride() + member * args.page_stride()];
      own.insert(own.end(), first, first + args.page_stride());
    }
    args.evidence = bench.put(own);
    const auto lse = bench.room<float>(args.num_lists() * c.num_rows);
    const auto sums = bench.room<SelectorSums>(args.num_lists());
    bench->sum_logits({args, lse});
    bench->weigh_candidates({args, lse, sums});
    bench->sum_heads({args, sums, head_sums.subspan(member++ * size, size)});
  }
  std::vector<RankedCandidate> all(whole.num_lists() * c.budget);
  const int64_t each = int64_t{c.num_kv_heads} / num_members * c.budget;
  for (int member = 0; member < num_members; ++member) {
    const auto best = bench.room<RankedCandidate>(kLayers * each);
    bench->score_apart({members[member], head_sums, num_members, best});
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      std::ranges::copy(bench.get(best.subspan(layer * each, each)),
                        &all[(layer * num_members + member) * each]);
    }
  }
  return all;
}

class Selector : public DeviceTest {
 protected:
  // By the plain twin's scores on one rank, nothing left out may beat what was kept.
  static testing::AssertionResult picks_the_best(const Trial& c) {
    Trial everything = c;
    everything.num_ranks = 1;
    everything.budget = c.end - c.first;
    const std::vector<RankedCandidate> all = select(plain_device_kind(), everything).best;
    const std::vector<int32_t> picked = select(GetParam(), c).positions;
    for (int64_t list = 0; list < int64_t{kLayers} * c.num_kv_heads; ++list) {
      const auto kept = std::span(picked).subspan(list * c.budget, c.budget);
      float worst_kept = std::numeric_limits<float>::max();
      float best_dropped = -worst_kept;
      int32_t num_kept = 0;
      for (const RankedCandidate candidate :
           std::span(all).subspan(list * everything.budget, everything.budget)) {
        if (num_kept < c.budget && kept[num_kept] == position_of(candidate)) {
          worst_kept = std::min(worst_kept, score_of(candidate));
          ++num_kept;
        } else {
          best_dropped = std::max(best_dropped, score_of(candidate));
        }
      }
      if (num_kept != c.budget || !(best_dropped <= worst_kept + 1e-4)) {
        return testing::AssertionFailure()
               << "list " << list << " has " << num_kept << " candidates in order; it kept "
               << worst_kept << " and dropped " << best_dropped;
      }
    }
    return testing::AssertionSuccess();
  }
};

TEST_P(Selector, OnAnyNumberOfRanks) {
  for (const int ranks : {1, 2, 3, 4}) EXPECT_TRUE(picks_the_best({.num_ranks = ranks})) << ranks;
}

TEST_P(Selector, OverSoManyPagesThatAGpuTakesThemInParts) {
  EXPECT_TRUE(picks_the_best({.options = {}, .num_kv_heads = 1, .num_rows = 1, .end = 33'000}));
}

TEST_P(Selector, WithRanksThatHoldFewCandidatesOrNone) {
  EXPECT_TRUE(picks_the_best({.first = 250, .end = 515, .budget = 200, .num_ranks = 4}));
  EXPECT_TRUE(picks_the_best({.first = 0, .end = 2, .budget = 1, .num_ranks = 2}));
}

TEST_P(Selector, ByEvidenceAloneGivesTheSameScores) {
  for (const double spread : {0.1, 3.0, 60.0}) {
    const Trial c{.options = {}, .num_ranks = 2, .spread = spread};
    EXPECT_TRUE(picks_the_best(c)) << spread;
    const auto scores = [&](const DeviceKind& kind) {
      std::vector<float> all;
      std::ranges::transform(select(kind, c).best, std::back_inserter(all), score_of);
      std::ranges::sort(all);
      return all;
    };
    EXPECT_TRUE(all_near(scores(GetParam()), scores(plain_device_kind()), 1e-3)) << spread;
  }
}

TEST_P(Selector, WithRandomOptions) {
  Random random(3);
  for (int trial = 0; trial < 16; ++trial) {
    const auto pick = [&](const std::vector<float>& values) {
      return values[random.between(0, 2)];
    };
    const Trial c{
        .options = {std::vector{0.1F, 0.5F, 1.0F, 4.0F}[trial % 4], pick({0, 0.02F, 1}),
                    pick({0, 0.5F, 2}), std::vector{0, 1, 7, 16, 100, 256}[random.between(0, 5)],
                    pick({0, 0.85F, 2}), pick({0.5F, 1, 2})},
        .num_kv_heads = random.between(1, 4),
        .num_rows = random.between(1, 7),
        .first = random.between(0, 300),
        .end = random.between(700, 1200),
        .budget = random.between(1, 399),
        .num_ranks = random.between(1, 3),
        .spread = pick({0.1F, 3, 12})};
    EXPECT_TRUE(picks_the_best(c)) << trial;
  }
}

TEST_P(Selector, ATieGoesToTheLowerPosition) {
  const Trial flat{.options = {.prior_max = 0}, .num_ranks = 3, .spread = 0, .equal_norms = true};
  std::vector<int32_t> lowest(flat.budget);
  std::iota(lowest.begin(), lowest.end(), flat.first);
  const std::vector<int32_t> picked = select(GetParam(), flat).positions;
  EXPECT_EQ(std::vector(picked.end() - flat.budget, picked.end()), lowest);
}

TEST_P(Selector, NanLogitsStillGiveDistinctCandidates) {
  const Trial broken{.num_ranks = 2, .spread = NAN};
  const std::vector<int32_t> picked = select(GetParam(), broken).positions;
  const auto list = std::span(picked).first(broken.budget);
  EXPECT_EQ(std::ranges::adjacent_find(list, std::greater_equal()), list.end());
  EXPECT_GE(list.front(), broken.first);
  EXPECT_LT(list.back(), broken.end);
}

TEST_P(Selector, HeadsOnSeveralMembersArePushedApartAsOnOne) {
  const Trial trial{.num_kv_heads = 4, .end = 700, .budget = 696};
  const auto scores_of = [](const std::vector<RankedCandidate>& best) {
    std::vector<float> scores(best.size());
    std::ranges::transform(best, scores.begin(), score_of);
    return scores;
  };
  const std::vector<float> expected = scores_of(select(plain_device_kind(), trial).best);
  EXPECT_TRUE(all_near(scores_of(score_by_members(GetParam(), trial, 2)), expected, 1e-3));
  EXPECT_TRUE(all_near(scores_of(score_by_members(plain_device_kind(), trial, 4)), expected, 1e-3));
}

SFI_FOR_EVERY_DEVICE(Selector);

}  // namespace
}  // namespace sfi::test
