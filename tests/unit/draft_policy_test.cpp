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
double gain(const DraftCosts& costs, const std::function<double(int64_t)>& chance_at) {
  constexpr int64_t kNumTokens = 4000;
  DraftPolicy policy;
  Random random(0);
  double seconds = 0;
  int64_t num_tokens = 0;
  for (int32_t count = 0; num_tokens < kNumTokens;) {
    const int32_t next = policy.count_fast_drafts(costs, 63);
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
      EXPECT_GT(gain(*costs, [&](int64_t) { return chance; }), 0.88) << chance;
  }
}

TEST(DraftPolicy, GainsNearlyWhatTheBestFixedCountWould) {
  EXPECT_GT(gain(kFromMemory, [](int64_t) { return 0.9; }), 1.25);  // at best 1.40
  EXPECT_GT(gain(kFromDisk, [](int64_t) { return 0.9; }), 5.5);     // at best 6.1
}

TEST(DraftPolicy, DraftsAgainOnceDraftsAreRightAgain) {
  EXPECT_GT(gain(kFromMemory, [](int64_t token) { return token < 500 ? 0 : 0.99; }), 1.5);
}

TEST(DraftPolicy, DoesNotDraftWhereAFastStepIsNoFaster) {
  EXPECT_EQ(DraftPolicy().count_fast_drafts({1, 0, [](int32_t /*rows*/) { return 1.0; }}, 63), 0);
}

TEST(StepCost, ForgetsTheTimeOfFastStepsThatNoLongerRun) {
  StepCost cost({.weight_bytes = 1e6});
  cost.observe_fast(100);
  cost.observe(cost.weights(), 0.01, {});
  EXPECT_EQ(cost.fast_seconds(), 100);
  for (int step = 0; step < 40; ++step) cost.observe(cost.weights(), 0.01, {});
  EXPECT_FALSE(cost.fast_seconds());
}

}  // namespace
}  // namespace sfi::test
