// Slow steps on emulated GPUs, whose runtime counts what the host asks of them.
#include <mutex>

#include "tests/emulator/counters.h"
#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/random_values.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

class GpuSlowStep : public testing::Test {
 protected:
  void SetUp() override {
    if (kind_ == nullptr) GTEST_SKIP() << "this build has no CUDA back end";
  }

  static Checkpoint model_of(int num_layers) {
    return TinyCheckpoint(Json{{"head_dim", 64},
                               {"num_attention_heads", 2},
                               {"num_key_value_heads", 1},
                               {"num_hidden_layers", num_layers}})
        .load();
  }

  // The most that any rank asked of its GPU.
  int64_t count(int64_t emulator::Counters::* field, const Checkpoint& model, int num_ranks,
                const std::vector<SequenceRequest>& requests) const {
    std::mutex mutex;
    int64_t most = 0;
    ClusterSettings settings = cluster_of(num_ranks);
    settings.at_exit = [&] {
      emulator::Counters counters{};
      kind_->cuda->find<decltype(sfi_emulator_counters)>("sfi_emulator_counters")(&counters);
      const std::lock_guard lock(mutex);
      most = std::max(most, counters.*field);
    };
    with_engine(model, settings, [&](Engine& engine) { generate_all(engine, requests); });
    return most;
  }

  ClusterSettings cluster_of(int num_ranks) const {
    ClusterSettings settings{.num_ranks = num_ranks, .device = *kind_};
    settings.engine.scheduler.max_chunk_rows = 4096;
    return settings;
  }

  // A slow step with a refresh, and then a fast step, for each cycle.
  static SequenceRequest cycles(int32_t count) {
    SequenceRequest request = tiny_request(Mode::sfi, 3, 2 * count);
    prepend_synthetic(request, 3 * kPageTokens);
    request.settings.options.min_gap = request.settings.options.max_gap = 2;
    return request;
  }

  const DeviceKind* kind_ = find_device_kind("EmulatedCuda");
};

// For the token, for the gather's counts, and at the step's end. The fast step waits once too.
TEST_F(GpuSlowStep, ARefreshWaitsThreeTimesWhateverItsLayersSequencesAndRanks) {
  for (const auto& [num_layers, batch, num_ranks] :
       {std::tuple{1, 1, 1}, {5, 3, 1}, {1, 1, 2}, {5, 3, 3}}) {
    const Checkpoint model = model_of(num_layers);
    const auto waits = [&](int32_t num_cycles) {
      return count(&emulator::Counters::waits, model, num_ranks,
                   std::vector(batch, cycles(num_cycles)));
    };
    EXPECT_EQ(waits(5) - waits(3), 2 * (3 + 1)) << num_layers << " layers on " << num_ranks;
  }
}

TEST_F(GpuSlowStep, ARelayMakesAtMostTwoNcclGroupsAHop) {
  const Checkpoint shallow = model_of(1);
  const Checkpoint deep = model_of(2);
  for (const auto& [num_ranks, expected] : {std::pair{2, 2}, {3, 4}, {5, 6}}) {
    const std::vector requests{tiny_request(Mode::dense, int64_t{200} * num_ranks, 1)};
    EXPECT_EQ(count(&emulator::Counters::nccl_groups, deep, num_ranks, requests) -
                  count(&emulator::Counters::nccl_groups, shallow, num_ranks, requests),
              expected);
  }
}

TEST_F(GpuSlowStep, ARelayGivesWhatOneRankGives) {
  // The logits spread about 3. Rounding to bf16 moves them by hundredths, and a lost block by
  // units.
  constexpr double kRounding = 0.1;
  const Checkpoint model = model_of(2);
  for (const int num_ranks : {2, 3, 5}) {
    const SequenceRequest request = tiny_request(Mode::sfi, int64_t{211} * num_ranks, 3);
    const auto logits_on = [&](int ranks) {
      Observations seen;
      force_tokens(seen, request.prompt_end(), {40, 41, 42});
      ClusterSettings settings = cluster_of(ranks);
      settings.observations = &seen;
      generate(model, settings, request);
      return seen.logits.begin()->second;
    };
    EXPECT_TRUE(all_near(logits_on(num_ranks), logits_on(1), kRounding)) << num_ranks;
  }
}

}  // namespace
}  // namespace sfi::test
