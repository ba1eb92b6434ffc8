#include <cmath>
#include <map>

#include "kernels/keep_best.h"
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

using RankedList = std::vector<RankedCandidate>;

RankedList best_of(const std::vector<double>& scores, int32_t budget) {
  RankedList ranked;
  for (int32_t position = 0; position < std::ssize(scores); ++position)
    ranked.push_back(rank_candidate(static_cast<float>(scores[position]), position));
  keep_best(ranked, budget);
  return ranked;
}

// By the formulas, over every candidate.
std::vector<double> lifted(const std::vector<double>& own, const std::map<int32_t, double>& before,
                           const FinishArgs& options) {
  std::vector<double> scores = own;
  for (size_t j = 0; j < own.size(); ++j) {
    for (size_t i = 0; i < j; ++i) {
      const double share = options.follow * std::pow(options.follow_decay, j - i - 1);
      scores[j] = std::max(scores[j], own[i] + std::log(share));
    }
    const auto distance = static_cast<double>(options.recent + own.size() - j);
    scores[j] = std::max(scores[j], std::log(options.recency / distance));
  }
  for (const auto& [position, score] : before)
    scores[position] = std::max(scores[position], score + std::log(options.memory));
  return scores;
}

using Support = DeviceTest;

TEST_P(Support, TheBestAloneGiveWhatAllCandidatesWould) {
  Random random(0);
  Bench bench(GetParam());
  const auto best = bench.room<RankedCandidate>(2 * 600);
  const auto selection = bench.room<RankedCandidate>(best.size());
  for (int trial = 0; trial < 200; ++trial) {
    const auto share = [&] { return std::array{0.0F, 0.3F, 0.9F, 0.99F}.at(random.between(0, 3)); };
    const int32_t scale = trial % 50 == 0 ? 20 : 1;  // then a budget may exceed a GPU's block
    const FinishArgs options{
        share(), share(), share(), share(), random.between(1, 50), scale * random.between(1, 30)};
    std::map<int32_t, double> before;
    for (int32_t end = 40 * scale; end < 200 * std::min(scale, 6);
         end += scale * random.between(0, 80)) {
      std::vector<double> own;
      for (const float noise : random.floats(end)) own.push_back(noise * noise * noise - 6);
      // It is the second of two lists.
      RankedList lists = best_of(std::vector<double>(end), options.budget);
      std::ranges::copy(best_of(own, options.budget), std::back_inserter(lists));
      upload(*bench, lists, best.first(std::ssize(lists)));
      FinishArgs args = options;
      args.memory = before.empty() ? 0 : options.memory;
      args.end_candidate = end;
      args.best = best.first(std::ssize(lists));
      args.selection = selection.first(std::ssize(lists));
      bench->finish_selection(args);
      std::vector<int32_t> selected;
      std::ranges::transform(bench.get(args.selection.subspan(options.budget)),
                             std::back_inserter(selected), position_of);
      std::vector<double> scores = lifted(own, std::exchange(before, {}), options);
      ASSERT_TRUE(std::ranges::is_sorted(selected));
      for (const int32_t position : selected)
        before[position] = std::exchange(scores.at(position), -1e9);
      ASSERT_EQ(std::ssize(before), options.budget);
      for (const auto& [position, score] : before)
        ASSERT_GT(score + 1e-3, std::ranges::max(scores)) << trial << " at " << position;
    }
  }
}

TEST_P(Support, ScoresThatAreNotFiniteStillGiveDistinctCandidates) {
  for (const float score : {NAN, -NAN, INFINITY, -INFINITY}) {
    Bench bench(GetParam());
    const RankedList best{rank_candidate(score, 3), rank_candidate(-2, 9),
                          rank_candidate(score, 10)};
    const FinishArgs args{0.3F, 0.9F, 0.7F, 0.1F, 4, 3, 20, bench.put(best), bench.put(best)};
    bench->finish_selection(args);
    std::vector<int32_t> positions;
    std::ranges::transform(bench.get(args.selection), std::back_inserter(positions), position_of);
    EXPECT_EQ(std::ranges::adjacent_find(positions, std::greater_equal()), positions.end())
        << score;
    EXPECT_THAT(positions, testing::Each(testing::AllOf(testing::Ge(3), testing::Lt(20)))) << score;
  }
}

SFI_FOR_EVERY_DEVICE(Support);

}  // namespace
}  // namespace sfi::test
