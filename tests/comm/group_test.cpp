// A group's operations, on every transport.
#include "tests/comm/world.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {
namespace {

TEST(Members, PassTheirOwnTrial) {
  on_every_member([](Device& /*device*/, Group& group) { EXPECT_NO_THROW(group.verify()); });
}

TEST(Members, AllGetTheSameBitsOfAnAverage) {
  on_every_member([](Device& device, Group& group) {
    DeviceArray<float> array(device);
    for (const int64_t count : {1, 2, 4096, 4097, 100'003}) {
      std::vector<float> expected(count);
      for (int member = 0; member < group.size(); ++member) {
        for (int64_t i = 0; const float value : Random(member).floats(count))
          expected[i++] += value / static_cast<float>(group.size());
      }
      group.average(array.assign(Random(group.member()).floats(count)));
      const std::vector<float> means = download(device, array.span());
      EXPECT_TRUE(all_near(means, expected, 1e-5));
      EXPECT_THAT(group.tell_all(means), testing::Each(means));
    }
  });
}

TEST(Members, TellEachOtherValuesOfAnySize) {
  on_every_member([](Device& /*device*/, Group& group) {
    const auto text_of = [](int member) { return std::string(member * size_t{70'000}, 'a'); };
    for (int member = 0; const std::string& text : group.tell_all(text_of(group.member())))
      EXPECT_EQ(text, text_of(member++));
    EXPECT_TRUE(group.leader_says(group.member() == 0));
    EXPECT_FALSE(group.all_say(group.member() + 1 < group.size()));
  });
}

// The emulator's NCCL stops the test if members record or replay at different times.
TEST(Members, RecordAgainTogetherWhenOneFreesMemoryOrChangesItsKey) {
  on_every_member([](Device& device, Group& group) {
    DeviceArray<float> array(device);
    const int64_t before = group.sent_bytes();
    int64_t each = 0;
    for (int step = 0; step < 12; ++step) {
      const bool is_last = group.member() + 1 == group.size();
      if (is_last && step == 3) device.allocate(64).reset();
      array.assign(std::vector(30, static_cast<float>(step + 2 * group.member())));
      group.run_recorded(device, is_last && step > 8 ? 1 : 0, [&] { group.average(array.span()); });
      EXPECT_NEAR(download(device, array.span())[0], step + group.size() - 1, 1e-4);
      if (step == 0) each = group.sent_bytes() - before;
    }
    EXPECT_EQ(group.sent_bytes() - before, 12 * each);
  });
}

}  // namespace
}  // namespace sfi::test
