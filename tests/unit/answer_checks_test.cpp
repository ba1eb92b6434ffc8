#include "measure/text/answer_checks.h"

#include <string>

#include "tests/support/checks.h"

namespace sfi::test {
namespace {

const std::string kWhaleText =
    "Call me Ishmael. Some years ago, never mind how long precisely,\nhaving little or no money in "
    "my purse, and nothing particular to interest me on shore, I thought I would sail about.";

TEST(AnswerChecks, ACopyMayStopEarlyGoOnOrBeWrappedAnew) {
  EXPECT_TRUE(copies(kWhaleText.substr(0, 60), kWhaleText));
  EXPECT_TRUE(copies(kWhaleText + " That is the passage.", kWhaleText));
  EXPECT_TRUE(copies(std::string(kWhaleText).replace(63, 1, "  "), kWhaleText));
}

TEST(AnswerChecks, AWrongWordOrAFewWordsAreNoCopy) {
  EXPECT_FALSE(copies(std::string(kWhaleText).replace(84, 5, "gold"), kWhaleText));
  EXPECT_FALSE(copies("Call me Ishmael.", kWhaleText));
  EXPECT_FALSE(copies("", kWhaleText));
}

TEST(AnswerChecks, ALoopIsNotProse) {
  EXPECT_TRUE(is_prose(kWhaleText));
  EXPECT_FALSE(is_prose(kWhaleText + kWhaleText + kWhaleText));
  EXPECT_FALSE(is_prose("Yes."));
}

}  // namespace
}  // namespace sfi::test
