#include "coordinator/api/answers/text_stream.h"

#include "common/utf8.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {
namespace {

TEST(TextStream, HoldsBackWhatMayBecomeAStop) {
  const std::string stop = "END!";
  TextStream stopped({&stop, 1});
  EXPECT_EQ(stopped.push("go EN"), "go ");
  EXPECT_EQ(stopped.push("D! more"), "");
  EXPECT_TRUE(stopped.is_stopped());
  EXPECT_EQ(stopped.finish(), "");

  TextStream ended({&stop, 1});
  EXPECT_EQ(ended.push("go EN"), "go ");
  EXPECT_EQ(ended.finish(), "EN");
}

TEST(TextStream, HoldsBackASplitCharacter) {
  TextStream stream;
  EXPECT_EQ(stream.push("a\xF0\x9F"), "a");
  EXPECT_EQ(stream.push("\x98\x80\xF0"), "😀");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

TEST(TextStream, AnyCutOfTheBytesGivesTheSameText) {
  const std::vector<std::string> pieces{"a", "b", "é", "😀", "\xF0\x9F", "\x80"};
  const std::string stop = "abéa";
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes;
    for (int i = 0; i < 60; ++i) bytes += pieces[random.between(0, trial % 2 == 0 ? 2 : 5)];
    TextStream stream({&stop, 1});
    std::string joined;
    for (size_t at = 0, size = 0; at < bytes.size(); at += size) {
      size = random.between(0, 5);
      const std::string delta = stream.push(std::string_view(bytes).substr(at, size));
      ASSERT_TRUE(is_utf8(delta));
      joined += delta;
    }
    const std::string whole = repair_utf8(bytes);
    ASSERT_EQ(joined + stream.finish(), whole.substr(0, whole.find(stop)));
  }
}

}  // namespace
}  // namespace sfi::test
