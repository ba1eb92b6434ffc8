#include "coordinator/engine/draft_policy.h"

#include "coordinator/engine/step_cost.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {
namespace {

// In dense steps: of a small model on a CPU, and of pages that come from a disk.
const DraftCosts kFromMemory{0.25, 0.4, [](int32_t rows) { return 0.85 + 0.15 * rows; }};
const DraftCosts kFromDisk{0.02, 0.03, [](int32_t /*rows*/) { return 1.0; }};

// Over dense mode. As in the engine, a count is chosen before the last span's result is known.
double gain(const DraftCosts& costs, const std::function<double(int64_t)>& chance_at,
            int64_t length = 4000) {
  DraftPolicy policy;
  Random random(0);
  double seconds = 0;
  int64_t num_tokens = 0;
  for (int32_t count = 0; num_tokens < length;) {
    std::vector<Token> drafts(count);
    policy.propose({}, costs, drafts);
    const int32_t next = policy.count_fast_drafts(costs);
    int32_t num_accepted = 0;
    while (num_accepted < count && random.chance(chance_at(num_tokens))) ++num_accepted;
    seconds += count * costs.fast_seconds + costs.slow_seconds(count + 1) +
               (next > 0 ? costs.refresh_seconds : 0);
    num_tokens += num_accepted + 1;
    policy.observe(std::exchange(count, next), num_accepted);
  }
  return static_cast<double>(num_tokens) * costs.slow_seconds(1) / seconds;
}

TEST(DraftPolicy, IsNeverMuchSlowerThanDense) {
  for (const DraftCosts* costs : {&kFromMemory, &kFromDisk}) {
    for (const double chance : {0.0, 0.3, 0.5, 0.7})
      EXPECT_GT(gain(*costs, [&](int64_t) { return chance; }), 0.97) << chance;
  }
}

TEST(DraftPolicy, RisksAShortAnswerOnlyForALargeGain) {
  const DraftCosts barely_worth_it{0.25, 0.6, [](int32_t rows) { return 0.9 + 0.1 * rows; }};
  EXPECT_DOUBLE_EQ(gain(barely_worth_it, [](int64_t) { return 0; }, 20), 1);
  EXPECT_GT(gain(barely_worth_it, [](int64_t) { return 0.99; }), 1.3);
  EXPECT_GT(gain(kFromDisk, [](int64_t) { return 1; }, 20), 4);
}

TEST(DraftPolicy, GainsNearlyWhatTheBestFixedCountWould) {
  EXPECT_GT(gain(kFromMemory, [](int64_t) { return 0.9; }), 1.25);  // at best 1.40
  EXPECT_GT(gain(kFromDisk, [](int64_t) { return 0.9; }), 5.5);     // at best 6.1
}

TEST(DraftPolicy, DraftsAgainOnceDraftsAreRightAgain) {
  EXPECT_GT(gain(kFromMemory, [](int64_t token) { return token < 500 ? 0 : 0.99; }), 1.5);
}

TEST(DraftPolicy, DoesNotDraftWhereAFastStepIsNoFaster) {
  EXPECT_EQ(DraftPolicy().count_fast_drafts({1, 0, [](int32_t /*rows*/) { return 1.0; }}), 0);
}

// The longest earlier match of the text's end, up to 32 tokens, by trying every place.
int32_t longest_match(const std::vector<Token>& text, std::optional<Token> followed_by = {}) {
  int32_t best = 0;
  for (size_t end = 1; end < text.size(); ++end) {
    if (followed_by && text[end] != *followed_by) continue;
    const auto earlier = std::make_reverse_iterator(text.begin() + static_cast<int64_t>(end));
    const auto length = std::mismatch(earlier, text.rend(), text.rbegin()).first - earlier;
    best = std::max(best, static_cast<int32_t>(std::min<int64_t>(length, 32)));
  }
  return best;
}

TEST(ContextCopier, ContinuesALongestMatch) {
  Random random(0);
  int num_matches = 0;
  for (int round = 0; round < 30; ++round) {
    const std::vector<Token> all = random.integers(400, 0, random.between(1, 6));
    const auto prompt = std::span(all).first(random.between(1, 200));
    auto first_long = prompt.size();
    while (first_long < all.size() &&
           longest_match({all.begin(), all.begin() + static_cast<int64_t>(first_long)}) < 8)
      ++first_long;
    ContextCopier copier;
    for (size_t end = prompt.size(); end <= all.size(); end += random.between(1, 9)) {
      if (random.chance(0.02)) end = prompt.size();  // a replay
      const std::vector<Token> text(all.begin(), all.begin() + static_cast<int64_t>(end));
      copier.catch_up({prompt, std::span(text).subspan(prompt.size())});
      const bool had_long_match = end > first_long;
      if (longest_match(text) < 3) {
        EXPECT_TRUE(had_long_match || copier.chance(0) == 0);
        continue;
      }
      ASSERT_GT(copier.chance(0), 0);
      if (!had_long_match) {  // or else a resumed one may go first
        EXPECT_EQ(longest_match(text, copier.drafts(1)[0]), longest_match(text));
        ++num_matches;
      }
    }
  }
  EXPECT_GT(num_matches, 1000);
}

// Over dense mode, where fast steps are too slow to draft.
double copying_gain(const std::vector<Token>& prompt, const std::vector<Token>& answer) {
  const DraftCosts costs{1, 1, [](int32_t rows) { return 0.6 + 0.4 * rows; }};
  DraftPolicy policy;
  double seconds = 0;
  size_t length = 1;
  while (length < answer.size()) {
    std::vector<Token> drafts;
    policy.propose({prompt, std::span(answer).first(length)}, costs, drafts);
    EXPECT_EQ(policy.count_fast_drafts(costs), 0);
    const auto right = std::ranges::mismatch(drafts, std::span(answer).subspan(length)).in1;
    seconds += costs.slow_seconds(1 + static_cast<int32_t>(drafts.size()));
    length += 1 + (right - drafts.begin());
  }
  return static_cast<double>(length - 1) / seconds;
}

TEST(DraftPolicy, CopiesAQuotationAndLosesLittleOnMatchesThatLeadNowhere) {
  Random random(0);
  const std::vector<Token> prompt = random.integers(20'000, 0, 15);
  EXPECT_GT(copying_gain(prompt, {prompt.begin() + 5000, prompt.begin() + 6000}),
            2.2);  // at best 2.5
  EXPECT_GT(copying_gain(prompt, random.integers(1000, 0, 15)), 0.98);
}

// Every `period` tokens, the source has `dropped` where the answer has `added`.
double gain_with_edits(int period, const std::vector<Token>& dropped,
                       const std::vector<Token>& added) {
  Random random(0);
  std::vector<Token> prompt, answer;
  for (int line = 0; line < 60; ++line) {
    const std::vector<Token> kept = random.integers(period + random.between(-2, 2), 10, 5000);
    for (const auto* part : {&kept, &dropped})
      prompt.insert(prompt.end(), part->begin(), part->end());
    for (const auto* part : {&kept, &added})
      answer.insert(answer.end(), part->begin(), part->end());
  }
  return copying_gain(prompt, answer);
}

TEST(DraftPolicy, GoesOnCopyingPastEditsAndEndsItsSpansBeforeThem) {
  EXPECT_GT(gain_with_edits(14, {1}, {2}), 2.1);         // a renamed variable; at best 2.27
  EXPECT_GT(gain_with_edits(14, {1, 2}, {3}), 1.95);     // a joined line
  EXPECT_GT(gain_with_edits(14, {1}, {2, 3, 4}), 1.65);  // a longer name
}

TEST(StepCost, LearnsWhatEachSizeOfCheckingStepCosts) {
  StepCost cost({.weight_bytes = 1e9, .row_flops = 1e9});
  cost.fix({1e9, 4e9});
  const auto predicted = [&](int64_t num_drafts) {
    return cost.seconds(cost.weights() + cost.checked_rows(0, num_drafts, 1));
  };
  for (int step = 0; step < 20; ++step) {
    for (const auto& [count, seconds] : {std::pair{1, 2.0}, {16, 3.0}}) {
      cost.observe(cost.weights() + cost.rows(0, count + 1), seconds, {},
                   {1, count, cost.rows(1, count).flops});
    }
  }
  EXPECT_NEAR(predicted(0), 1.25, 0.01);
  EXPECT_NEAR(predicted(1), 2, 0.05);
  EXPECT_NEAR(predicted(16), 3, 0.05);
}

TEST(StepCost, ExpectsOfALongSpanWhatShortOnesHaveShown) {
  StepCost cost({.weight_bytes = 1e9, .row_flops = 1e9});
  cost.fix({1e9, 4e9});
  for (const int count : {2, 4, 8}) {  // each draft takes twice as long as its arithmetic
    cost.observe(cost.weights() + cost.rows(0, count + 1), 1.25 + count / 2.0, {},
                 {1, count, cost.rows(1, count).flops});
  }
  EXPECT_NEAR(cost.seconds(cost.weights() + cost.checked_rows(0, 48, 1)), 25.25, 4);
}

TEST(StepCost, ForgetsTheTimeOfFastStepsThatNoLongerRun) {
  StepCost cost({.weight_bytes = 1e6});
  cost.observe_fast(100);
  cost.observe(cost.weights(), 0.01, {});
  EXPECT_EQ(cost.fast_seconds(), 100);
  for (int step = 0; step < 300; ++step) cost.observe(cost.weights(), 0.01, {});
  EXPECT_FALSE(cost.fast_seconds());
}

}  // namespace
}  // namespace sfi::test
