#include "worker/decoding/trigger.h"

#include "tests/support/checks.h"

namespace sfi::test {
namespace {

TEST(Boundary, EndsASentenceOrHoldsANewline) {
  for (const char* text : {".", "end?", "!\")", ".” ", "。", "？’", "a\nb", "...", "\xE2."}) {
    EXPECT_TRUE(is_boundary(text)) << text;
  }
  for (const char* text : {"", "a", ".5", ",", "\")", ".]", ";", "\r", "\xE3\x80", ".\xE2"}) {
    EXPECT_FALSE(is_boundary(text)) << text;
  }
}

// In `tokens` a dot is a boundary. The result marks the tokens whose step is slow.
std::string slow_steps(const std::string& tokens, const SfiOptions& options) {
  Trigger trigger;
  std::string marks;
  for (const char token : tokens) marks += trigger.advance(token == '.', options) ? 'S' : '-';
  return marks;
}

TEST(Trigger, FiresOnTheFirstTokenOfASentenceOnceTheGapAllows) {
  EXPECT_EQ(slow_steps("a.aa..aa.aa.a", {.min_gap = 4, .max_gap = 99}), "------S-----S");
}

TEST(Trigger, MaxGapWins) {
  EXPECT_EQ(slow_steps("aaaa.aaaa", {.min_gap = 10, .max_gap = 3}), "--S--S--S");
}

TEST(Trigger, EveryDenseStepIsSlow) { EXPECT_EQ(slow_steps("a.a", {.mode = Mode::dense}), "SSS"); }

}  // namespace
}  // namespace sfi::test
