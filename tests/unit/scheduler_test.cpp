#include "measure/instruments.h"
#include "tests/unit/fake_workers.h"
#include "worker/slow/step_layout.h"

namespace sfi::test {
namespace {

constexpr HeadShape kHeads{8, 2, 64};

SequenceRequest request_of(int64_t prompt_tokens, int32_t max_tokens, Mode mode = Mode::sfi) {
  return {.prompt = std::vector<Token>(prompt_tokens, 1),
          .settings = {.options = {.mode = mode, .recent = 64, .budget = 300},
                       .max_tokens = max_tokens}};
}

// Of SmolLM2-135M.
const ModelCost kCost{269e6, 23040, 212e6, 69120};

SequenceRequest prefill_from(int32_t position, int64_t num_tokens) {
  SequenceRequest request = request_of(num_tokens, 1);
  prepend_synthetic(request, position);
  return request;
}

// `each` runs after every new request.
void run_random_load(FakeWorkers& workers, const PoolSize& pools,
                     const std::function<void()>& each) {
  Random& random = workers.random;
  for (SequenceId id = 0; id < 40; ++id) {
    SequenceRequest request = request_of(0, random.between(1, random.chance(0.3) ? 2000 : 300),
                                         random.chance(0.2) ? Mode::dense : Mode::sfi);
    const int64_t longest =
        pools.max_length(request.settings.options) - request.settings.max_tokens;
    request.prompt.resize(random.chance(0.1) ? longest
                                             : random.between(1, random.chance(0.5) ? 5 : longest));
    // Prompts are a tree: each page is one of two.
    for (size_t at = 100; at < request.prompt.size(); at += kPageTokens)
      request.prompt[at] = random.chance(0.8) ? 1 : 2;
    request.scores_prompt = random.chance(0.1);
    request.settings.options.sparse_prefill =
        pools.max_length(request.settings.options) > request.longest() + 4 * kPageTokens &&
        random.chance(0.5);
    if (request.scores_prompt) {
      workers.scheduler.add(id, request);
    } else {
      workers.add_sharing(id, request, random.chance(0.8) ? "" : "other");
    }
    if (random.chance(0.05)) workers.scheduler.erase_idle_pages({.salt = PageNames::salt_of("")});
    if (const SequenceId cancelled = random.between(0, id); random.chance(0.2)) {
      workers.scheduler.remove(cancelled);
      workers.finished.insert(cancelled);
    }
    each();
    for (int i = random.between(0, 30); i > 0; --i) workers.round();
  }
  for (int rounds = 0; workers.round(); ++rounds) ASSERT_LT(rounds, 100'000);
  for (SequenceId id = 0; id < 40; ++id)
    EXPECT_TRUE(workers.finished.contains(id) || workers.failed.contains(id));
  workers.scheduler.erase_idle_pages({});
  workers.round();
  EXPECT_TRUE(workers.holds_nothing());
}

SchedulerSettings small_pools(uint64_t seed) {
  ModelCost cost = kCost;
  cost.mixers.resize(seed / 4 % 2 == 0 ? 1 : 6, Mixer::full);
  return {.num_ranks = static_cast<int>(seed % 4 + 1),
          .pool_pages = 12,
          .heads = kHeads,
          .cost = cost,
          .max_running = 7,
          .latency_target = seed % 3 == 0 ? 0.03 : 0.5,
          .allowance = 50};
}

TEST(Scheduler, UnderRandomLoadEverySequenceEndsAndNoPageLeaks) {
  int64_t num_evictions = 0, num_pauses = 0, num_sparse = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SchedulerSettings settings = small_pools(seed);
    settings.cold_pages = seed % 5 < 3 ? 0 : 7;
    FakeWorkers workers(settings, seed);
    run_random_load(workers, settings.pools(), [] {});
    EXPECT_THAT(workers.failed, testing::IsEmpty());
    num_evictions += workers.scheduler.num_evictions();
    num_pauses += workers.num_pauses;
    num_sparse += workers.num_sparse;
  }
  EXPECT_GT(num_evictions, 10);
  EXPECT_GT(num_pauses, 1000);
  EXPECT_GT(num_sparse, 100 * kPageTokens);
}

TEST(Scheduler, UnderRandomLossesAndShrinkingPoolsNoWrongPageOrTokenSurvives) {
  int64_t num_spoilt = 0;
  size_t num_failed = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SchedulerSettings settings = small_pools(seed);
    settings.pool_pages = 24;
    settings.cold_pages = 15;
    settings.streamed_chunk_factor = 4;
    FakeWorkers workers(settings, seed);
    workers.chance_of_loss = 0.004;
    run_random_load(workers, settings.pools(), [&] {
      if (seed % 2 == 0) workers.pool_pages = workers.random.between(9, 40);
    });
    num_spoilt += workers.num_spoilt;
    num_failed += workers.failed.size();
  }
  EXPECT_GT(num_spoilt, 200);
  EXPECT_GT(num_failed, 20);
  EXPECT_LT(num_failed, 400);
}

TEST(Scheduler, ASequenceWhosePagesAreAlwaysLostFails) {
  FakeWorkers workers({.pool_pages = 20, .heads = kHeads, .latency_target = 1e6});
  workers.chance_of_loss = 1;
  workers.scheduler.add(0, request_of(1000, 10));
  for (int rounds = 0; workers.round(); ++rounds) ASSERT_LT(rounds, 10);
  EXPECT_THAT(workers.failed, testing::ElementsAre(0));
}

// A new short request comes every round, for as long as the long ones need.
TEST(Scheduler, UnderEndlessShortRequestsLongOnesStillGetMemoryAndTime) {
  for (const double latency_target : {0.001, 0.5}) {
    FakeWorkers workers({.num_ranks = 2,
                         .pool_pages = 40,
                         .heads = kHeads,
                         .cost = kCost,
                         .latency_target = latency_target});
    workers.scheduler.add(0, request_of(4000, 10));
    workers.scheduler.add(1, request_of(19'000, 10));
    for (SequenceId id = 2; !workers.finished.contains(0) || !workers.finished.contains(1); ++id) {
      ASSERT_LT(id, 8000);
      workers.scheduler.add(id, request_of(20, 30));
      workers.round();
    }
  }
}

TEST(Scheduler, AShortRequestPassesLongOnesThatPrefillOrWaitForMemory) {
  for (const int32_t position : {0, 61'440, 1 << 20}) {
    FakeWorkers workers({.pool_pages = 9000, .heads = kHeads, .cost = kCost});
    for (SequenceId id = 0; id < 20; ++id)
      workers.scheduler.add(id, prefill_from(position, 100'000));
    for (int i = 0; i < 20; ++i) workers.round();
    workers.scheduler.add(20, request_of(30, 1));
    workers.round();
    workers.round();
    EXPECT_TRUE(workers.finished.contains(20)) << position;
  }
}

TEST(Scheduler, AShortRequestPassesOneThatWaitsForALaterLongOneAndALongQueue) {
  for (const int64_t pool_pages : {200, 9000}) {
    FakeWorkers workers(
        {.pool_pages = pool_pages, .heads = kHeads, .cost = kCost, .max_running = 8});
    workers.scheduler.add(0, request_of(3000, 1));
    workers.scheduler.add(1, request_of(50'000, 1));
    for (SequenceId id = 2; id < 20; ++id) workers.scheduler.add(id, request_of(30'000, 1));
    while (!workers.finished.contains(0)) workers.round();
    workers.round();
    workers.scheduler.add(20, request_of(30, 1));
    workers.round();
    EXPECT_TRUE(workers.finished.contains(20)) << pool_pages;
  }
}

TEST(Scheduler, AShortRequestPassesOneThatWaitsForAnEarlierOnesSketch) {
  SchedulerSettings settings{.pool_pages = 240, .heads = kHeads, .cost = kCost};
  settings.sketches = SketchPlaces::of(kHeads, 60);
  FakeWorkers workers(settings);
  for (SequenceId id = 0; id < 2; ++id) {
    SequenceRequest request = request_of(90 * kPageTokens, 100);
    request.settings.options.recall = 256;
    settings.fit_sketch(request);
    ASSERT_EQ(request.most_sketched, 90);
    workers.scheduler.add(id, request);
  }
  workers.round();
  ASSERT_EQ(workers.plan.admitted.size(), 1);
  workers.scheduler.add(2, request_of(30, 1));
  workers.round();
  workers.round();
  EXPECT_TRUE(workers.finished.contains(2));
}

TEST(Scheduler, QuestionsShareAPrefillThatOutlivesItsFirstAskerAndFitWhereOneCopyFits) {
  FakeWorkers workers({.num_ranks = 3, .pool_pages = 100, .heads = kHeads, .cost = kCost});
  for (SequenceId id = 0; id < 9; ++id) workers.add_sharing(id, request_of(65'536 + 10 + id, 20));
  for (int i = 0; i < 50; ++i) workers.round();
  EXPECT_EQ(workers.scheduler.num_waiting(), 0);
  workers.scheduler.remove(0);
  while (workers.round()) {
  }
  EXPECT_EQ(workers.finished.size(), 8);
  EXPECT_EQ(workers.num_prefilled, 65'536 + 8 * 10 + 36);
}

TEST(Scheduler, AHitOnTheOldestPagesOfAFullPoolKeepsThemAndIdleOnesGoFromTheEnd) {
  FakeWorkers workers({.pool_pages = 20, .heads = kHeads});
  SequenceId id = 0;
  const auto prefilled_for = [&](const char* salt, int64_t num_pages) {
    workers.add_sharing(id++, request_of(num_pages * kPageTokens + 1, 1, Mode::dense), salt);
    workers.num_prefilled = 0;
    while (workers.round()) {
    }
    return workers.num_prefilled / kPageTokens;
  };
  EXPECT_EQ(prefilled_for("a", 9), 9);
  EXPECT_EQ(prefilled_for("b", 10), 10);
  EXPECT_EQ(prefilled_for("a", 13), 4);
  EXPECT_EQ(prefilled_for("b", 10), 4);
}

TEST(Scheduler, ExactModeHoldsAWorkingSetOnlyWhileFastStepsDraft) {
  struct Switch : Drafter {
    const int32_t& count;

    explicit Switch(const int32_t& given) : count(given) {}
    int32_t count_fast_drafts(const DraftCosts& /*costs*/) const override { return count; }
    void propose(const SequenceText& /*text*/, const DraftCosts& /*costs*/,
                 std::vector<Token>& /*drafts*/) override {}
    void observe(int32_t /*num_drafted*/, int32_t /*num_accepted*/) override {}
  };
  Scheduler scheduler({.pool_pages = 6, .heads = kHeads, .cost = kCost});
  int32_t count = 0, position = 10;
  for (SequenceId id = 0; id < 3; ++id) {
    SequenceRequest request = request_of(position, 20, Mode::exact);
    request.make_drafter = [&] { return std::make_unique<Switch>(count); };
    scheduler.add(id, request);
  }
  // Returns the pages taken for working sets, or given back, and the drafts asked for.
  const auto round = [&] {
    const Plan plan = scheduler.next_plan().value();
    EXPECT_EQ(plan.spans.size(), 3);
    std::pair<std::vector<int32_t>, int32_t> seen;
    for (const WorkingPages& change : plan.working_pages) seen.first.push_back(change.count);
    for (const Span& span : plan.spans) {
      seen.second += span.drafts_wanted;
      scheduler.record(
          {.sequence = span.sequence, .position = position, .slow = true, .next_is_slow = true});
    }
    ++position;
    return seen;
  };
  using testing::ElementsAre, testing::Pair;
  EXPECT_THAT(round(), Pair(ElementsAre(), 0));
  count = 4;
  EXPECT_THAT(round(), Pair(ElementsAre(1, 1, 1), 12));
  EXPECT_THAT(round(), Pair(ElementsAre(), 12));
  count = 0;
  EXPECT_THAT(round(), Pair(ElementsAre(0, 0, 0), 0));
}

TEST(Scheduler, SequencesThatShareAPromptShareTheCostOfReadingIt) {
  struct Watcher : Drafter {
    double& seconds;

    explicit Watcher(double& given) : seconds(given) {}
    int32_t count_fast_drafts(const DraftCosts& costs) const override {
      seconds = costs.slow_seconds(1);
      return 0;
    }
    void propose(const SequenceText& /*text*/, const DraftCosts& /*costs*/,
                 std::vector<Token>& /*drafts*/) override {}
    void observe(int32_t /*num_drafted*/, int32_t /*num_accepted*/) override {}
  };
  // Of one of two sequences of four pages, where reading a token takes a second and nothing else
  // counts.
  const auto step_seconds = [](int64_t num_shared_pages) {
    Scheduler scheduler({.pool_pages = 64,
                         .heads = kHeads,
                         .cost = {1e-9, 1, 1e-9, 1e-9},
                         .fixed_speeds = DeviceLimits{1, 1}});
    double seconds = 0;
    for (SequenceId id = 0; id < 2; ++id) {
      SequenceRequest request = request_of(4 * int64_t{kPageTokens} + 1, 20, Mode::exact);
      request.prompt.at(num_shared_pages * kPageTokens) = 2 + static_cast<Token>(id);
      request.names = PageNames::of(request.prompt, "");
      request.make_drafter = [&] { return std::make_unique<Watcher>(seconds); };
      scheduler.add(id, request);
    }
    for (int round = 0; round < 100 && seconds == 0; ++round) scheduler.next_plan();
    return seconds;
  };
  EXPECT_NEAR(step_seconds(0), 1025, 1);
  EXPECT_NEAR(step_seconds(4), 513, 1);
  EXPECT_NEAR(step_seconds(2), 750, 100);
}

TEST(Scheduler, ExactModesBudgetGrowsWithThePromptWhileItIsCheapAndNobodySetIt) {
  const auto budget = [](
                          int64_t length, int64_t pool_pages,
                          const std::function<void(SequenceSettings&)>& change = [](auto&) {}) {
    SequenceRequest request{.prompt = std::vector<Token>(length), .settings = {.max_tokens = 1}};
    change(request.settings);
    SchedulerSettings{.pool_pages = pool_pages, .cost = kCost}.raise_budget(request);
    return request.settings.options.budget;
  };
  EXPECT_EQ(budget(8000, 1000), 2048);
  EXPECT_EQ(budget(20'000, 1000), 2500);
  EXPECT_EQ(budget(100'000, 1000), 2918);  // a quarter of the weights
  EXPECT_EQ(budget(20'000, 150), 2400);    // a sixteenth of the pool
  EXPECT_EQ(budget(100'000, 401), 2048);   // the prompt leaves no room for more
  EXPECT_EQ(budget(20'000, 1000, [](auto& given) { given.options.has_own_budget = true; }), 2048);
  EXPECT_EQ(budget(20'000, 1000, [](auto& given) { given.options.mode = Mode::sfi; }), 2048);
  EXPECT_EQ(budget(20'000, 1000, [](auto& given) { given.support_bins.count = 8; }), 2048);
}

TEST(Scheduler, AHugeMaxTokensReservesNoMoreThanTheAllowance) {
  FakeWorkers workers({.pool_pages = 50, .heads = kHeads});
  for (SequenceId id = 0; id < 10; ++id) workers.scheduler.add(id, request_of(10, 12'000));
  workers.round();
  EXPECT_EQ(workers.plan.admitted.size(), 10);
}

TEST(Scheduler, ChunksComeToTakeTheLatencyTargetOnAnyMachineAndTheEstimateHolds) {
  for (const double speed : {0.5, 30.0}) {
    FakeWorkers workers(
        {.pool_pages = 9000, .heads = kHeads, .cost = kCost, .max_chunk_rows = 65536});
    workers.bytes_per_second *= speed;
    workers.flops *= speed;
    workers.scheduler.add(0, request_of(speed < 1 ? 30'000 : 300'000, 1));
    for (int i = 0; i < 30; ++i) workers.round();
    const double estimate = workers.scheduler.seconds_left(0).value_or(0);
    double total = 0;
    while (workers.round() && workers.finished.empty()) {
      total += workers.step_seconds;
      ASSERT_NEAR(workers.step_seconds, 0.4, 0.2);
    }
    EXPECT_NEAR(estimate / total, 1, 0.15);
  }
}

TEST(Scheduler, AChunkWhoseFixedCostPassesTheTargetIsLargeAndAlone) {
  FakeWorkers workers({.pool_pages = 9000, .heads = kHeads, .cost = kCost});
  workers.flops = 20e12;
  workers.scheduler.add(1, request_of(5, 100'000, Mode::dense));
  for (int i = 0; i < 10; ++i) workers.round();
  workers.scheduler.add(2, prefill_from(1 << 20, 500'000));
  for (int i = 0; i < 50; ++i) workers.round();  // until the costs are known
  for (int i = 0; i < 50; ++i) {
    const SequenceId last = workers.plan.spans.at(0).sequence;
    workers.round();
    ASSERT_EQ(workers.plan.spans.size(), 1);
    const Span& span = workers.plan.spans[0];
    ASSERT_NE(span.sequence, last);
    // Its rows cost as much as reading the context does at about 220.
    ASSERT_TRUE(span.sequence == 1 || span.num_rows > 150) << span.num_rows;
  }
}

TEST(Scheduler, AChunkHasRowsForEveryRankUntilAttentionKeepsThemAllBusy) {
  for (const int num_ranks : {1, 2, 3, 8}) {
    const auto chunk_rows_at = [&](int32_t position) {
      Scheduler scheduler({.num_ranks = num_ranks,
                           .pool_pages = 9000,
                           .heads = kHeads,
                           .cost = kCost,
                           .latency_target = 0.001});
      scheduler.add(0, prefill_from(position, 1000));
      return scheduler.next_plan().value_or(Plan{}).spans.at(0).num_rows;
    };
    EXPECT_EQ(chunk_rows_at(0), 16 * num_ranks);
    EXPECT_EQ(chunk_rows_at(61'440), 16) << num_ranks;
  }
}

TEST(Scheduler, SequencesSpreadOverTheRanksAsDecodingRanks) {
  Scheduler scheduler({.num_ranks = 3, .pool_pages = 100, .heads = kHeads});
  for (SequenceId id = 0; id < 6; ++id) scheduler.add(id, request_of(10, 10));
  std::vector<int> counts(3);
  const Plan plan = scheduler.next_plan().value_or(Plan{});
  for (const Admission& admission : plan.admitted) ++counts.at(admission.decoding_rank);
  EXPECT_THAT(counts, testing::ElementsAre(2, 2, 2));
}

TEST(Scheduler, ForTimingABatchGetsItsFirstTokensInOneStepAfterAllChunks) {
  Scheduler scheduler({.pool_pages = 100, .heads = kHeads});
  for (SequenceId id = 0; id < 4; ++id) {
    SequenceRequest request = request_of(500 * id + 1, 10);
    request.starts_with_others = true;
    scheduler.add(id, request);
  }
  Plan plan;
  while (std::ranges::count(plan.spans, 0, &Span::num_tail_rows) == std::ssize(plan.spans)) {
    plan = scheduler.next_plan().value_or(Plan{});
    ASSERT_FALSE(plan.spans.empty());
  }
  EXPECT_EQ(std::ranges::count(plan.spans, 0, &Span::num_chunk_rows), 4);
}

TEST(Scheduler, OnlyTheRefreshesThatFitShareASlowStep) {
  Scheduler scheduler({.pool_pages = 1 << 20, .heads = kHeads});
  SequenceRequest request = request_of(1, 10);
  const int64_t page_bytes = evidence_size(kHeads, 1, 1) * int64_t{sizeof(float)};
  prepend_synthetic(request, static_cast<int32_t>(SchedulerSettings{}.max_evidence_bytes * 2 / 5 /
                                                  page_bytes * kPageTokens));
  for (SequenceId id = 0; id < 3; ++id) scheduler.add(id, request);
  EXPECT_EQ(scheduler.next_plan().value_or(Plan{}).spans.size(), 2);
  EXPECT_EQ(scheduler.next_plan().value_or(Plan{}).spans.size(), 1);
}

}  // namespace
}  // namespace sfi::test
