// Fast steps on the emulated GPU, whose runtime counts what the host asks of it.
#include "tests/emulator/counters.h"
#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

// Products in bf16 move these log-probabilities by hundredths; a wrong row or slot, by units.
constexpr double kBf16Rounding = 0.15;

class Graph : public testing::Test {
 protected:
  void SetUp() override {
    if (kind_ == nullptr) GTEST_SKIP() << "this build has no CUDA back end";
  }

  // What the rank asked of its GPU in all.
  emulator::Counters count(const std::vector<SequenceRequest>& requests) const {
    return count(model_, requests);
  }

  emulator::Counters count(const Checkpoint& model, const std::vector<SequenceRequest>& requests,
                           int group_size = 1) const {
    emulator::Counters counters{};
    std::mutex mutex;
    ClusterSettings settings{.num_ranks = group_size, .group_size = group_size, .device = *kind_};
    settings.at_exit = [&] {
      const std::lock_guard lock(mutex);
      kind_->cuda->find<decltype(sfi_emulator_counters)>("sfi_emulator_counters")(&counters);
    };
    with_engine(model, settings, [&](Engine& engine) { generate_all(engine, requests); });
    return counters;
  }

  static SequenceRequest fast_steps(int32_t num_steps, uint64_t seed = 0) {
    SequenceRequest request = tiny_request(Mode::sfi, 10, num_steps + 1, seed);
    request.settings.options.min_gap = request.settings.options.max_gap = 100;
    return request;
  }

  const DeviceKind* kind_ = find_device_kind("EmulatedCuda");
  const Checkpoint model_ = TinyCheckpoint(Json{{"head_dim", 64}}).load();
};

TEST_F(Graph, EachLaterFastStepIsOneReplayAndOneWait) {
  const emulator::Counters few = count({fast_steps(2)});
  const emulator::Counters many = count({fast_steps(12)});
  EXPECT_EQ(many.graphs_launched - few.graphs_launched, 10);
  EXPECT_EQ(many.waits - few.waits, 10);
  EXPECT_EQ(many.kernels_launched, few.kernels_launched);
  EXPECT_EQ(many.allocations, few.allocations);
}

TEST_F(Graph, AGroupsReductionsAndSamplingAreInsideTheGraph) {
  for (const Sampling& sampling : {Sampling{}, {.temperature = 1, .top_p = 0.9F, .top_k = 50}}) {
    const auto count_steps = [&](int32_t num_steps) {
      SequenceRequest request = fast_steps(num_steps);
      request.settings.sampling = sampling;
      return count(model_, {request}, 3);
    };
    const emulator::Counters few = count_steps(3), many = count_steps(7);
    EXPECT_EQ(many.graphs_launched - few.graphs_launched, 4);
    EXPECT_EQ(many.waits - few.waits, 4);
    EXPECT_EQ(many.kernels_launched, few.kernels_launched);
    EXPECT_EQ(many.nccl_collectives, few.nccl_collectives);
    // One after the embedding, two in each layer, and those of sampling.
    EXPECT_EQ(count_steps(1).nccl_collectives - count_steps(0).nccl_collectives,
              1 + 2 * 2 + (sampling.temperature > 0 ? 10 : 1));
  }
}

TEST_F(Graph, ExpertsLeaveAStepOneReplayAndOneWait) {
  const Checkpoint model = TinyCheckpoint(tiny_experts()).load();
  for (const int batch : {1, 9}) {
    const emulator::Counters few = count(model, std::vector(batch, fast_steps(2)));
    const emulator::Counters many = count(model, std::vector(batch, fast_steps(6)));
    EXPECT_EQ(many.graphs_launched - few.graphs_launched, 4);
    EXPECT_EQ(many.waits - few.waits, 4);
    EXPECT_EQ(many.kernels_launched, few.kernels_launched);
    EXPECT_EQ(many.allocations, few.allocations);
  }
}

TEST_F(Graph, MoreExpertsTakeNoMoreAllocations) {
  const auto allocations = [&](int num_experts) {
    const TinyCheckpoint files(tiny_experts({{"num_experts", num_experts}}));
    return count(files.load(), {fast_steps(1)}).allocations;
  };
  EXPECT_EQ(allocations(40), allocations(4));
}

TEST_F(Graph, ReplaysOfPaddedBatchesRouteEachRowAsIfItWereAlone) {
  const Checkpoint model = TinyCheckpoint(tiny_experts()).load();
  const std::vector requests{fast_steps(8, 0), fast_steps(8, 1), fast_steps(8, 2)};
  std::vector<std::shared_ptr<Recorder>> together;
  with_engine(model, {.device = *kind_},
              [&](Engine& engine) { together = generate_all(engine, requests); });
  for (size_t i = 0; i < requests.size(); ++i) {
    Observations seen;  // its watcher runs every step without a recording
    EXPECT_EQ(together[i]->ids(),
              generate(model, {.device = *kind_, .observations = &seen}, requests[i])->ids());
  }
}

TEST_F(Graph, BatchesOfFourAndThreeShareABucket) {
  const SequenceRequest five = fast_steps(5);
  EXPECT_EQ(count({five, five, five, fast_steps(2)}).kernels_launched,
            count({five, five, five, five}).kernels_launched);
}

TEST_F(Graph, ReplaysOfPaddedBatchesGiveWhatTheCpuGivesAlone) {
  // Sequences end at different times, and slow steps between the replays make buffers grow.
  std::vector<SequenceRequest> requests;
  for (int i = 0; i < 5; ++i) {
    requests.push_back(tiny_request(Mode::sfi, 5 + 125 * (i % 3), 20 - 3 * i, i));
    requests.back().settings.options.budget = 300;
  }
  std::vector<std::shared_ptr<Recorder>> on_gpu;
  with_engine(model_, {.device = *kind_},
              [&](Engine& engine) { on_gpu = generate_all(engine, requests); });
  for (size_t i = 0; i < requests.size(); ++i) {
    Observations seen;
    force_tokens(seen, requests[i].prompt_end(), on_gpu[i]->ids());
    generate(model_, {.observations = &seen}, requests[i]);
    auto logits = seen.logits.begin();
    for (const GeneratedToken& token : on_gpu[i]->tokens) {
      const std::vector<float>& row = logits++->second;
      double sum = 0;
      for (const float logit : row) sum += std::exp(logit);
      EXPECT_NEAR(token.sampled.chosen.logprob, row.at(token.sampled.chosen.token) - std::log(sum),
                  kBf16Rounding);
    }
  }
}

}  // namespace
}  // namespace sfi::test
