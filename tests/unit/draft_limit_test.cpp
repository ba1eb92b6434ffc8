#include "measure/bench/draft_limit.h"

#include "tests/support/answers.h"

namespace sfi::test {
namespace {

const StepTimes kTimes{.checking = {{0, 10}, {1, 12}, {3, 20}},
                       .fast = 1,
                       .refresh = 4,
                       .min_gap = 16,
                       .max_drafts = 7};

TEST(DraftLimit, FollowsFromTheTimesAndTheAcceptance) {
  EXPECT_DOUBLE_EQ(kTimes.slow(2), 16);
  EXPECT_DOUBLE_EQ(kTimes.slow(7), 36);
  EXPECT_DOUBLE_EQ(kTimes.gain_by_fast_steps(0), 1);
  EXPECT_DOUBLE_EQ(kTimes.gain_by_fast_steps(1), 80.0 / (7 + 36 + 2));

  std::vector<Token> prompt(100);
  std::iota(prompt.begin(), prompt.end(), 0);
  const std::vector<Token> quotation(prompt.begin() + 10, prompt.begin() + 27), other(17, 200);
  prompt.insert(prompt.end(), {7, 8, 9});
  EXPECT_DOUBLE_EQ(kTimes.gain_by_copying({{{prompt, quotation}}}), 80.0 / 36);
  EXPECT_DOUBLE_EQ(kTimes.gain_by_copying({{{prompt, std::span(other).first(4)}}}), 1);
}

TEST(DraftLimit, TimesEachSizeOfStepThatFitsAndCountsRightDrafts) {
  with_engine(tiny_model(), {}, [](Engine& engine) {
    SequenceRequest request = tiny_request(Mode::exact, 600, 60);
    request.settings.options.max_gap = 11;
    const StepTimes times = time_steps(engine, {request, request}).value();
    EXPECT_THAT(times.checking,
                testing::ElementsAre(testing::Key(0), testing::Key(1), testing::Key(2),
                                     testing::Key(3), testing::Key(7), testing::Key(10)));
    EXPECT_LT(measure_fast_acceptance(engine, {request}), 0.9);
    request.settings.options.budget = 1000;
    EXPECT_EQ(measure_fast_acceptance(engine, {request}), 1);
  });
}

}  // namespace
}  // namespace sfi::test
