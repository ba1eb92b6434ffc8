// Chunks that pause between layers, and sparse prefills, as the scheduler plans them.
#include "tests/unit/fake_workers.h"

namespace sfi::test {
namespace {

// Of a model of 1.7B, on a machine that takes 17 ms for each row.
SchedulerSettings large_model() {
  return {.pool_pages = 400,
          .heads = {32, 32, 64},
          .cost = {.weight_bytes = 3.4e9,
                   .token_bytes = 196608,
                   .row_flops = 3.4e9,
                   .pair_flops = 196608,
                   .mixers = std::vector(24, Mixer::full)},
          .fixed_speeds = DeviceLimits{30e9, 200e9}};
}

SequenceRequest prompt_of(int64_t num_tokens, int32_t max_tokens = 1, bool is_sparse = false) {
  SequenceRequest request{
      .prompt = std::vector<Token>(num_tokens, 1),
      .settings = {.options = {.mode = Mode::dense, .sparse_prefill = is_sparse},
                   .max_tokens = max_tokens}};
  large_model().fit_sparse_rows(request);
  return request;
}

TEST(LoneChunks, AnIdleServerTakesWholeChunksInRoundsThatKeepToTheTarget) {
  FakeWorkers workers(large_model());
  workers.scheduler.add(0, prompt_of(2049));
  const double estimate = (workers.round(), workers.scheduler.seconds_left(0).value());
  double total = workers.step_seconds;
  while (workers.round() && workers.finished.empty()) {
    EXPECT_EQ(workers.plan.spans.at(0).num_rows, 512);
    EXPECT_LT(workers.step_seconds, 0.5);
    total += workers.step_seconds;
  }
  EXPECT_EQ(workers.num_prefilled, 2049);
  EXPECT_NEAR(estimate / total, 1, 0.1);
}

TEST(LoneChunks, AnArrivalCutsInBetweenTwoLayers) {
  FakeWorkers workers(large_model());
  workers.scheduler.add(0, prompt_of(2049));
  workers.round();
  const int32_t layer = workers.plan.pauses_at.value();
  workers.scheduler.add(1, prompt_of(10));
  workers.round();
  EXPECT_THAT(workers.finished, testing::ElementsAre(1));
  workers.round();
  EXPECT_EQ(workers.plan.first_layer, layer);
}

TEST(LoneChunks, WhileOthersDecodeAChunkSharesTheirStep) {
  FakeWorkers workers(large_model());
  workers.scheduler.add(0, prompt_of(10, 100));
  workers.round();
  workers.scheduler.add(1, prompt_of(2049));
  workers.round();
  EXPECT_EQ(workers.plan.spans.size(), 2);
}

TEST(LoneChunks, APauseLeavesDeviceMemoryForAnArrival) {
  SchedulerSettings settings = large_model();
  settings.cold_pages = settings.pool_pages - 2;
  FakeWorkers workers(settings);
  workers.scheduler.add(0, prompt_of(2049));
  workers.round();
  workers.scheduler.add(1, prompt_of(10));
  workers.round();
  EXPECT_THAT(workers.finished, testing::ElementsAre(1));
}

// Returns the rows that it computed: all of them, and the sparse ones.
std::pair<int64_t, int64_t> prefill(FakeWorkers& workers, int64_t num_tokens, bool is_sparse) {
  const std::pair before(workers.num_prefilled, workers.num_sparse);
  workers.add_sharing(std::ssize(workers.finished), prompt_of(num_tokens, 1, is_sparse));
  while (workers.round()) {
  }
  return {workers.num_prefilled - before.first, workers.num_sparse - before.second};
}

TEST(SparsePrefill, UsesDensePagesAndNeverGivesItsOwnToADenseRequest) {
  using testing::Pair;
  FakeWorkers workers(large_model());
  EXPECT_THAT(prefill(workers, 1791, true), Pair(1791, 0));
  EXPECT_THAT(prefill(workers, 4100, true), Pair(4100 - 1536, 3840 - 1536));
  EXPECT_THAT(prefill(workers, 4100, true), Pair(260, 0));
  EXPECT_THAT(prefill(workers, 2600, false), Pair(2600 - 1536, 0));
  // Its earlier sparse pages leave less to do than the longer dense prefix would.
  EXPECT_THAT(prefill(workers, 4400, true), Pair(4400 - 3840, 256));
  EXPECT_THAT(prefill(workers, 4400, false), Pair(4400 - 2560, 0));
  EXPECT_THAT(prefill(workers, 4400, true), Pair(48, 0));
}

TEST(SparsePrefill, IsDenseWithoutRoomForItsSummariesOrWhenThePromptIsScored) {
  SchedulerSettings settings = large_model();
  SequenceRequest request = prompt_of(4000, 1, true);
  for (const int64_t num_pages : {17, 16}) {
    settings.pool_pages = num_pages;
    settings.fit_sparse_rows(request);
    EXPECT_EQ(request.sparse_rows.count > 0, num_pages == 17);
  }
  request.scores_prompt = true;
  large_model().fit_sparse_rows(request);
  EXPECT_EQ(request.sparse_rows.count, 0);
}

}  // namespace
}  // namespace sfi::test
