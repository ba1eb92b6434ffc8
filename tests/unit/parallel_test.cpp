#include "common/parallel.h"

#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <thread>

namespace sfi::test {
namespace {

TEST(Parallel, RunsEachTaskOnceAndNoTwoUnderOneThreadsNumber) {
  for (int round = 0; round < 3000; ++round) {
    const int num_threads = 1 + round % 5;
    std::vector<int> runs(round % 37);
    std::vector<std::atomic<int>> users(num_threads);
    parallel_for(num_threads, std::ssize(runs), [&](int64_t task, int thread) {
      EXPECT_EQ(users.at(thread)++, 0);
      ++runs[task];
      --users[thread];
    });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

// It would never return if a helper stayed asleep.
TEST(Parallel, WakesHelpersThatHaveFallenAsleep) {
  for (int round = 0; round < 3; ++round) {
    std::latch all_here(4);
    parallel_for(4, 4, [&](int64_t, int) { all_here.arrive_and_wait(); });
    EXPECT_TRUE(all_here.try_wait());
    std::this_thread::sleep_for(Seconds(0.02));
  }
}

}  // namespace
}  // namespace sfi::test
