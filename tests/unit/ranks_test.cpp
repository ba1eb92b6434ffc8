// The same tokens, fed through any number of ranks whose memory starts as NaN.
#include <atomic>
#include <numeric>

#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/random_values.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

// The logits spread about 3. Sums in another order can round a key to the next bf16.
constexpr double kRounding = 0.01;

struct Replay {
  std::vector<float> logits;
  std::vector<std::vector<int32_t>> selected;
  Outcome outcome;
};

Replay replay(const SequenceRequest& request, ClusterSettings settings) {
  Observations seen;
  force_tokens(seen, request.prompt_end(), Random(9).integers(request.settings.max_tokens, 32, 64));
  settings.observations = &seen;
  Replay result;
  result.outcome = generate(tiny_model(), settings, request)->outcome;
  for (const auto& [position, row] : seen.logits)
    result.logits.insert(result.logits.end(), row.begin(), row.end());
  result.selected = seen.selected;
  EXPECT_EQ(seen.logits.size(), request.settings.max_tokens);
  return result;
}

Replay replay(const SequenceRequest& request, int num_ranks,
              const DeviceKind& device = precise_device_kind()) {
  return replay(request, {.num_ranks = num_ranks, .pool_pages = 12, .device = device});
}

TEST(Ranks, AOneTokenPromptOnFourRanks) {
  for (const Mode mode : {Mode::dense, Mode::sfi}) {
    const SequenceRequest request = tiny_request(mode, 1, 12);
    EXPECT_TRUE(all_near(replay(request, 4).logits, replay(request, 1).logits, 1e-5));
  }
}

TEST(Ranks, AgreeAtEveryStepOnPromptsAroundAWholeLapOfPages) {
  for (const int num_ranks : {2, 3, 4}) {
    for (const int extra : {-1, 0, 1}) {
      for (const Mode mode : {Mode::dense, Mode::sfi}) {
        SCOPED_TRACE(fmt::format("{} ranks, {:+}, {}", num_ranks, extra, mode_name(mode)));
        const SequenceRequest request = tiny_request(mode, num_ranks * kPageTokens + extra, 10);
        const Replay one = replay(request, 1);
        const Replay many = replay(request, num_ranks);
        EXPECT_EQ(many.selected.empty(), mode == Mode::dense);
        // In these seeded cases no score is near enough to a tie for rounding to change a support.
        EXPECT_EQ(many.selected, one.selected);
        EXPECT_TRUE(all_near(many.logits, one.logits, kRounding));
      }
    }
  }
}

class RowCounter : public ForwardingDevice {
 public:
  RowCounter(std::unique_ptr<Device> inner, std::atomic<int64_t>& most)
      : ForwardingDevice(*inner), owned_(std::move(inner)), most_(most) {}

  void embed(const EmbedArgs& args) override {
    const int64_t count = args.output.count;
    for (int64_t seen = most_; seen < count && !most_.compare_exchange_weak(seen, count);) {
    }
    ForwardingDevice::embed(args);
  }

 private:
  std::unique_ptr<Device> owned_;
  std::atomic<int64_t>& most_;
};

TEST(Ranks, ShareTheRowsOfAChunkThatLiesInOnePage) {
  const SequenceRequest request = tiny_request(Mode::dense, 2 * kPageTokens + 30, 4);
  const std::vector<float> alone = replay(request, 1).logits;
  for (const int num_ranks : {2, 3}) {
    std::atomic<int64_t> most = 0;
    ClusterSettings settings{.num_ranks = num_ranks, .wrap_device = [&](auto inner) {
                               return std::make_unique<RowCounter>(std::move(inner), most);
                             }};
    settings.engine.scheduler.max_chunk_rows = 96;
    EXPECT_TRUE(all_near(replay(request, settings).logits, alone, kRounding));
    EXPECT_EQ(most, 96 / num_ranks);
  }
}

TEST(Ranks, ACachedPromptAroundAWholeLapGivesWhatAColdOneGives) {
  for (const int num_ranks : {1, 2, 3}) {
    for (const int extra : {-1, 0, 1, 2}) {
      SequenceRequest request = tiny_request(Mode::sfi, num_ranks * kPageTokens + extra, 10);
      const std::vector<float> cold = replay(request, 1).logits;
      request.names = PageNames::of(request.prompt, "");
      Observations seen;
      force_tokens(seen, request.prompt_end(), Random(9).integers(10, 32, 64));
      with_engine(tiny_model(), {.num_ranks = num_ranks, .pool_pages = 12, .observations = &seen},
                  [&](Engine& engine) {
                    generate_all(engine, {request});
                    EXPECT_EQ(generate_all(engine, {request})[0]->outcome.cached_tokens,
                              (extra == 2 ? num_ranks : num_ranks - 1) * kPageTokens);
                  });
      std::vector<float> warm;
      for (const auto& [position, row] : seen.logits)
        warm.insert(warm.end(), row.begin(), row.end());
      EXPECT_TRUE(all_near(warm, cold, kRounding));
    }
  }
}

TEST(Ranks, TheTunedEngineAgreesWithThePlainOne) {
  const SequenceRequest request = tiny_request(Mode::sfi, 300, 20);
  EXPECT_TRUE(all_near(replay(request, 2).logits, replay(request, 1, plain_device_kind()).logits,
                       kRounding));
}

TEST(Ranks, SfiThatDropsNothingIsDenseEvenAsFastStepsCrossPages) {
  SequenceRequest request = tiny_request(Mode::sfi, 240, 300);
  request.settings.options = {.mode = Mode::sfi, .budget = 1000, .min_gap = 5, .max_gap = 40};
  const Replay sfi = replay(request, 3);
  EXPECT_GT(sfi.outcome.fast_steps, 250);
  EXPECT_EQ(sfi.outcome.approximated_tokens, 0);
  request.settings.options.mode = Mode::dense;
  EXPECT_TRUE(all_near(sfi.logits, replay(request, 1).logits, kRounding));
}

TEST(Ranks, SfiThatDropsMostIsNotDense) {
  const Replay sfi = replay(tiny_request(Mode::sfi, 600, 10), 1);
  EXPECT_EQ(sfi.outcome.approximated_tokens, sfi.outcome.fast_steps);
  EXPECT_FALSE(
      all_near(sfi.logits, replay(tiny_request(Mode::dense, 600, 10), 1).logits, 10 * kRounding));
}

std::vector<int64_t> pages_held(const Engine& engine) {
  const EngineStatus status = engine.status();
  std::vector<int64_t> held(status.ranks.size());
  std::ranges::transform(status.ranks, held.begin(),
                         [](const RankStatus& rank) { return rank.num_pages.device; });
  return held;
}

TEST(Ranks, EachHoldsItsShareOfThePagesAndFreesThem) {
  constexpr int64_t kNumPages = 25;
  SequenceRequest request = tiny_request(Mode::dense, 5, 3);
  prepend_synthetic(request, (kNumPages - 1) * kPageTokens);
  for (const int num_ranks : {1, 2, 3, 4}) {
    with_engine(tiny_model(), {.num_ranks = num_ranks}, [&](Engine& engine) {
      std::vector<int64_t> held;
      const auto recorder = std::make_shared<Recorder>();
      recorder->on_each = [&](const GeneratedToken&) {
        held = pages_held(engine);
        return true;
      };
      engine.submit({{request, recorder}});
      recorder->wait();
      EXPECT_EQ(std::reduce(held.begin(), held.end()), kNumPages);
      EXPECT_THAT(held,
                  testing::Each(testing::AnyOf(kNumPages / num_ranks, kNumPages / num_ranks + 1)));

      generate_all(engine, {tiny_request(Mode::dense, 5, 2)});
      held = pages_held(engine);
      EXPECT_LE(std::reduce(held.begin(), held.end()), 1);
    });
  }
}

}  // namespace
}  // namespace sfi::test
