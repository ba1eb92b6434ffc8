// Holds the plan to the engine's own parts, and its bounds to cases worked by hand.
#include "measure/plan/layouts.h"
#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::HasSubstr;

// The shape of an 8B Llama.
constexpr double kLayerParameters = 4096.0 * (2 * 4096 + 2 * 1024 + 3 * 14336);
constexpr double kStepBytes = 2 * (32 * kLayerParameters + 4096.0 * 128256);
constexpr double kTokenBytes = 32 * 2 * 1024 * 2;
constexpr int64_t kPlanPageBytes = 32 * kMiB;

SizingQuestion eight_billion(int num_ranks, int64_t context) {
  SizingQuestion question{.model = {{.hidden_size = 4096,
                                     .vocab_size = 128256,
                                     .heads = {32, 8, 128},
                                     .layers = std::vector(32, LayerSpec{.mlp = MlpSpec{14336}}),
                                     .rotary = {.frequencies = std::vector<double>(64)}}},
                          .hardware = HardwareChoice().resolve(),
                          .work = {.context = context, .gap = 24},
                          .num_ranks = num_ranks,
                          .group_size = 1};
  question.work.options.recall = 0;  // test_plan.py covers the sketch
  return question;
}

Estimate answer_to(const SizingQuestion& question) { return Sizing::of(question).asked; }

testing::Matcher<double> about(double value, double share = 1e-9) {
  return testing::DoubleNear(value, value * share);
}

TEST(Plan, CountsTheMatricesThatACheckpointHolds) {
  for (const bool tied : {false, true}) {
    const TinyCheckpoint files(Json{{"tie_word_embeddings", tied}});
    const Checkpoint checkpoint = files.load();
    const ParameterCounts counts = ParameterCounts::of(checkpoint.config());
    const HostWeights& weights = checkpoint.weights();
    EXPECT_EQ(counts.per_step() * size_of(weights.at(Role::embedding).values.type),
              weights.bytes_per_step());
  }
}

TEST(Plan, PredictsWhatASlowStepSendsRoundTheRing) {
  constexpr int32_t kContext = 4096, kSteps = 4;
  const ModelOutline model{tiny_model().config()};
  const Hardware hardware = HardwareChoice().resolve();
  for (const Mode mode : {Mode::sfi, Mode::dense}) {
    for (const auto& [num_ranks, group_size] :
         {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 1}, {4, 2}, {6, 3}}) {
      // The last token comes from a fast step, so every slow step selects.
      SequenceRequest request = tiny_request(mode, 2, 2 * kSteps + 2);
      prepend_synthetic(request, kContext);
      request.settings.options.min_gap = request.settings.options.max_gap = 2;
      const Workload work{.context = kContext, .options = request.settings.options};
      const Outcome outcome = generate(tiny_model(), {num_ranks, group_size, 40}, request)->outcome;
      const Split split = Split::required(model.config, num_ranks, group_size);
      const int64_t slow_steps = mode == Mode::sfi ? kSteps : 2 * kSteps + 1;
      EXPECT_EQ(outcome.traffic.ring_bytes,
                slow_steps * Bounds(model, hardware, work, num_ranks, split).ring_bytes(mode));
    }
  }
}

TEST(Plan, TheLongestContextIsTheLastThatFits) {
  for (const int num_ranks : {1, 3, 8}) {
    SizingQuestion question = eight_billion(num_ranks, 2);
    question.kv = {40 * kPlanPageBytes, 17 * kPlanPageBytes, 0};
    const KvBudget budget = answer_to(question).budget;
    // The working set takes 10 pages, and one cold slot stays free.
    EXPECT_EQ(budget.longest_in_device, 30 * 256 * num_ranks);
    EXPECT_EQ(budget.longest, 46 * 256 * num_ranks);
    for (const int64_t extra : {0, 1}) {
      question.work.context = budget.longest_in_device + extra;
      EXPECT_EQ(answer_to(question).spills, extra == 1);
      question.work.context = budget.longest + extra;
      EXPECT_EQ(answer_to(question).sfi.has_value(), extra == 0);
    }
    EXPECT_TRUE(answer_to(question).dense) << "it has no working set";
  }
}

TEST(Plan, ABatchNeedsDeviceMemoryForItsWorkingSets) {
  SizingQuestion question = eight_billion(2, 8192);
  question.kv.device = 64 * kPlanPageBytes;
  question.work.batch = 10;  // on each rank, 5 working sets of 10 pages, and 10 pages to write
  EXPECT_TRUE(answer_to(question).sfi);
  question.work.batch = 11;
  EXPECT_THAT(answer_to(question).obstacle, HasSubstr("working sets"));
}

TEST(Plan, DefaultBudgetsShareTheHostAndLeaveRoomForStreaming) {
  const PageLayout layout(eight_billion(1, 2).model.config);
  FreeSpace free{10 * kGiB, 64 * kGiB, 400 * kGiB, 4};
  const ByTier gpu = choose_tier_pages(layout, {}, free, 16 * kGiB);
  EXPECT_EQ(gpu.device * kPlanPageBytes + StreamBuffers(layout, gpu).bytes.device, 10 * kGiB);
  EXPECT_EQ(gpu.host * kPlanPageBytes, 8 * kGiB);
  EXPECT_EQ(gpu.disk, 319);  // of 320, since each also has a record
  EXPECT_EQ(choose_tier_pages(layout, {.device = kGiB}, free, 16 * kGiB).device, 32);

  free.gpu_spare_bytes.reset();
  const ByTier cpu = choose_tier_pages(layout, {.disk = 0}, free, 16 * kGiB);
  EXPECT_EQ(cpu.device * kPlanPageBytes, 6 * kGiB);
  EXPECT_EQ(cpu.host + cpu.disk, 0);
}

TEST(Plan, OneRankIsBoundByTheBytesThatItReads) {
  SizingQuestion question = eight_billion(1, 100'000);
  question.work.batch = 3;
  const Estimate answer = answer_to(question);
  const double slow = (kStepBytes + 3 * 100'000 * kTokenBytes) / 3350e9;
  const double fast = (kStepBytes + 3 * (4 + 2048 + 256) * kTokenBytes) / 3350e9;
  EXPECT_THAT(answer.dense->token.seconds, about(slow));
  EXPECT_THAT(answer.sfi->token.seconds, about((slow + 23 * fast) / 24));
  EXPECT_THAT(answer.tensor_parallel->token.seconds, about(slow));
  EXPECT_EQ(answer.dense->token.limit, "KV");
  EXPECT_EQ(answer.sfi->token.limit, "weights");

  const double pairs = 100'000.0 * 100'001 / 2;
  const double flops =
      31 * (2 * kLayerParameters * 100'000 + 4 * 4096 * pairs) + 2 * 4096.0 * 2048 * 100'000;
  EXPECT_THAT(answer.sfi->prefill.seconds, about(flops / 989.4e12));
}

TEST(Plan, ColdPagesStreamAtTheSpeedOfTheirTier) {
  SizingQuestion question = eight_billion(2, 1 << 20);  // 64 GiB on each rank
  question.kv = {16 * kGiB, 64 * kGiB, 0};
  const Bound from_host = answer_to(question).dense->token;
  EXPECT_THAT(from_host.seconds, about(48.0 * kGiB / 64e9));
  EXPECT_EQ(from_host.limit, "host memory");

  question.kv = {16 * kGiB, 8 * kGiB, 64 * kGiB};
  question.hardware.disk_bandwidth = 1e9;
  const Speed from_disk = *answer_to(question).dense;
  EXPECT_THAT(from_disk.token.seconds, about(2 * 40.0 * kGiB / 1e9)) << "the ranks share the disk";
  double tokens = 0;
  for (int64_t position = 0; position < 1 << 20; position += 8192)
    tokens += static_cast<double>(std::max<int64_t>(position - 2 * 24 * 8192, 0));
  EXPECT_THAT(from_disk.prefill.seconds, about(tokens * kTokenBytes * 31 / 32 / 1e9));
  EXPECT_EQ(from_disk.prefill.limit, "disk");
}

TEST(Plan, SmallBlocksGoThereAndBackAndALapEntersEachHostOnce) {
  const double laps = 2 * 23.0 / 24 * (3e-3 + 21e-5);
  for (const auto& [batch, latency] : {std::pair{1, 2e-3}, {24, 2e-3}, {96, laps}}) {
    SizingQuestion question = eight_billion(24, 1 << 16);
    question.work.batch = batch;
    const double before = answer_to(question).dense->token.seconds;
    question.hardware.network_latency += 1e-3;
    question.hardware.link_latency += 1e-5;
    EXPECT_THAT(answer_to(question).dense->token.seconds - before, about(32 * latency));
  }
}

TEST(Plan, ASlowNetworkStopsPrefillAtOneHost) {
  SizingQuestion question = eight_billion(16, 1 << 20);
  EXPECT_EQ(Sizing::of(question).prefill_ranks, 32);
  question.hardware.network_bandwidth = 1e9;
  const Sizing sizing = Sizing::of(question);
  EXPECT_EQ(sizing.prefill_ranks, 8);
  const double row_bytes = 2 * (4096 + 4096) + 4 * 32;  // bf16, but for the log-sum-exps
  EXPECT_THAT(sizing.asked.sfi->prefill.seconds, about(31 * row_bytes * (15 << 16) / 1e9));
}

TEST(Plan, TensorParallelismCutsTheWeightsButNoKvHead) {
  SizingQuestion question = eight_billion(16, 1 << 20);
  question.hardware.ranks_per_host = 16;
  const double all_reduce = 0.6e-6 + 2 * 4096 * 15.0 / 16 / 450e9;
  EXPECT_THAT(answer_to(question).tensor_parallel->token.seconds,
              about((kStepBytes / 16 + (1 << 20) * kTokenBytes / 8) / 3350e9 + 64 * all_reduce));

  question.work.context = 8192;
  question.hardware.gpu_memory = 12 * kGiB;
  const Estimate answer = answer_to(question);
  EXPECT_THAT(answer.obstacle,
              HasSubstr("leaves no room for KV in 12.0 GiB: use --tensor-parallel 2"));
  EXPECT_FALSE(answer.dense);
  EXPECT_TRUE(answer.tensor_parallel);
}

TEST(Plan, AGroupReadsItsShareOfTheWeightsAndOfTheKv) {
  SizingQuestion question = eight_billion(8, 1 << 20);
  question.group_size = 8;
  const Estimate answer = answer_to(question);
  const double links = 65 * (0.6e-6 + 4 * 4096 * 7.0 / 8 / 450e9);
  const double slow = (kStepBytes + (1 << 20) * kTokenBytes) / 8 / 3350e9 + links;
  const double fast = (kStepBytes + (4 + 2048 + 256) * kTokenBytes) / 8 / 3350e9 + links;
  EXPECT_THAT(answer.dense->token.seconds, about(slow));
  EXPECT_THAT(answer.sfi->token.seconds, about((slow + 23 * fast) / 24));
  EXPECT_EQ(answer.sfi_ring_bytes, 0);
  question.group_size = 1;
  EXPECT_THAT(answer_to(question).tensor_parallel->token.seconds,
              about(answer.tensor_parallel->token.seconds));
}

TEST(Plan, LatencyIsBestInGroupsThatFillAHost) {
  const Layouts layouts = Layouts::of(eight_billion(32, 1 << 17));
  ASSERT_EQ(layouts.all.size(), 6);
  EXPECT_EQ(layouts.for_latency, 8);
  // Sharers hold no KV twice, where plain tensor parallelism has each head on four ranks.
  EXPECT_GT(layouts.all.back().exact->batch, 3 * layouts.plain->batch);
}

// A separate estimate on paper gave 2.2 and 1.4.
TEST(Plan, OneLongStreamGainsLessOnMoreGpus) {
  for (const auto& [num_ranks, gain] : {std::pair{8, 2.2}, {32, 1.4}}) {
    const Estimate answer = answer_to(eight_billion(num_ranks, 1 << 20));
    EXPECT_THAT(answer.dense->token.seconds / answer.sfi->token.seconds, about(gain, 0.12));
  }
}

}  // namespace
}  // namespace sfi::test
