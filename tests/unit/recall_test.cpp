// Recall through the whole engine. Every run is fed the same tokens.
#include <atomic>
#include <cmath>

#include "measure/forwarding_device.h"
#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/random_values.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

constexpr int32_t kPromptPages = 8;

const Checkpoint& recalling_model() {
  static const Checkpoint model =
      TinyCheckpoint(Json{{"head_dim", 64}, {"num_attention_heads", 4}, {"num_key_value_heads", 2}})
          .load();
  return model;
}

// A page fills during the answer, and leaves the window.
SequenceRequest recalling(int32_t recall, Mode mode = Mode::sfi, int64_t pages = kPromptPages) {
  SequenceRequest request = tiny_request(mode, pages * kPageTokens - 10, 40);
  request.settings.options.recall = recall;
  request.forced = Random(9).integers(40, 32, 64);
  request.names = PageNames::of(request.prompt, "");
  return request;
}

std::vector<float> logprobs_of(const Recorder& answer) {
  std::vector<float> all;
  all.reserve(answer.tokens.size());
  for (const GeneratedToken& token : answer.tokens) all.push_back(token.sampled.chosen.logprob);
  return all;
}

std::vector<float> logprobs_of(const SequenceRequest& request,
                               const ClusterSettings& cluster = {}) {
  return logprobs_of(*generate(recalling_model(), cluster, request));
}

double mean_distance(const std::vector<float>& one, const std::vector<float>& other) {
  double sum = 0;
  for (size_t i = 0; i < one.size(); ++i) sum += std::abs(one[i] - other.at(i));
  return sum / static_cast<double>(one.size());
}

TEST(Recall, MoreOfItComesNearerToDense) {
  const std::vector<float> dense = logprobs_of(recalling(0, Mode::dense));
  const auto error = [&](int32_t recall) {
    return mean_distance(logprobs_of(recalling(recall)), dense);
  };
  EXPECT_LT(error(300), error(0) / 2);
  EXPECT_LT(error(4096), error(0) / 3);
}

// Rounding may swap a token at the edge of what is recalled, so the mean distance is compared with
// what recall changes.
TEST(Recall, GivesTheSameOnAnyRanksTiersAndDevices) {
  const SequenceRequest request = recalling(300, Mode::sfi, 4);
  const std::vector<float> expected = logprobs_of(request);
  const double effect = mean_distance(logprobs_of(recalling(0, Mode::sfi, 4)), expected);
  for (const ClusterSettings& cluster : {ClusterSettings{.num_ranks = 3},
                                         {.pool_pages = 6, .host_pages = 10},
                                         {.num_ranks = 2, .pool_pages = 5, .disk_pages = 10},
                                         {.device = plain_device_kind()}}) {
    const auto answer = generate(recalling_model(), cluster, request);
    EXPECT_EQ(answer->outcome.recall, 300);
    EXPECT_LT(mean_distance(logprobs_of(*answer), expected), effect / 100) << cluster.pool_pages;
  }
  if (const DeviceKind* gpu = find_device_kind("EmulatedCuda")) {
    EXPECT_LT(mean_distance(logprobs_of(request, {.num_ranks = 2, .device = *gpu}), expected),
              effect / 5);  // it multiplies in bf16
  }
}

TEST(Recall, SequencesWithOnePromptShareASketchThatTravelsOnce) {
  SequenceRequest request = recalling(100);
  request.starts_with_others = true;
  // What all ranks send, with the prompt's sketch made after the prefill.
  struct Counting : TensorTransport {
    Counting(std::unique_ptr<TensorTransport> wrapped, std::atomic<int64_t>& total)
        : inner(std::move(wrapped)), bytes(total) {}
    void pass(Neighbours ranks, ConstDeviceBytes to, DeviceBytes from) override {
      inner->pass(ranks, to, from);
    }
    void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
      for (const Transfer& send : sends) {
        if (send.bytes.size() % (SketchLayout{64}.size() * sizeof(Bf16)) == 0)
          bytes += send.bytes.size();
      }
      inner->exchange(sends, receives);
    }
    std::unique_ptr<TensorTransport> inner;
    std::atomic<int64_t>& bytes;
  };
  const std::vector<float> alone = logprobs_of(request);
  const auto sketch_bytes = [&](int batch) {
    std::atomic<int64_t> bytes = 0;
    const ClusterSettings cluster{.num_ranks = 2, .wrap_transport = [&](auto inner) {
                                    return std::make_unique<Counting>(std::move(inner), bytes);
                                  }};
    with_engine(recalling_model(), cluster, [&](Engine& engine) {
      for (const auto& answer : generate_all(engine, std::vector(batch, request)))
        EXPECT_LT(mean_distance(logprobs_of(*answer), alone), 0.01);
    });
    return bytes.load();
  };
  // Two sequences decode on two ranks. The next two share all but the last two pages.
  const int64_t page_bytes = int64_t{2} * recalling_model().config().num_layers() *
                             SketchLayout{64}.size() * int64_t{sizeof(Bf16)};
  EXPECT_EQ(sketch_bytes(2), kPromptPages * page_bytes);
  EXPECT_EQ(sketch_bytes(4), (kPromptPages + 2) * page_bytes);
}

// Each rank's device has less room than the one before.
class CrampedDevice : public ForwardingDevice {
 public:
  CrampedDevice(std::unique_ptr<Device> inner, int64_t index)
      : ForwardingDevice(*inner), owned_(std::move(inner)), index_(index) {}

  DeviceTuning tuning() const override {
    return {index_ == 0 ? kGiB : 1, index_ == 0 ? kGiB : 1, int64_t{2} * 8 * kPageTokens};
  }

 private:
  std::unique_ptr<Device> owned_;
  int64_t index_;
};

TEST(Recall, UnequalDevicesThatTakeAFewRowsAtATimeGiveTheSame) {
  std::vector<SequenceRequest> batch;
  for (const int64_t pages : {4, 3, 2, 3, 4, 2}) {
    batch.push_back(recalling(100, Mode::sfi, pages));
    batch.back().settings.max_tokens = 8;
    batch.back().starts_with_others = true;
  }
  std::atomic<int64_t> num_devices = 0;
  const auto cramp = [&](auto inner) {
    return std::make_unique<CrampedDevice>(std::move(inner), num_devices++);
  };
  const DeviceKind* gpu = find_device_kind("EmulatedCuda");
  ClusterSettings cluster{.num_ranks = 2, .device = gpu != nullptr ? *gpu : precise_device_kind()};
  std::vector<std::shared_ptr<Recorder>> roomy;
  with_engine(recalling_model(), cluster,
              [&](Engine& engine) { roomy = generate_all(engine, batch); });
  cluster.wrap_device = cramp;
  with_engine(recalling_model(), cluster, [&](Engine& engine) {
    for (size_t i = 0; const auto& answer : generate_all(engine, batch)) {
      EXPECT_EQ(answer->outcome.recall, 100);
      EXPECT_TRUE(all_near(logprobs_of(*answer), logprobs_of(*roomy[i++]), 1e-5));
    }
  });
}

TEST(Recall, ASharedSketchOutlivesTheSequenceThatMadeIt) {
  const SequenceRequest whole = recalling(100);
  SequenceRequest brief = whole;
  brief.settings.max_tokens = 12;
  // Room for two sequences only if they share.
  with_engine(recalling_model(), {.pool_pages = 17}, [&](Engine& engine) {
    for (int round = 0; round < 2; ++round) {
      const auto answers = generate_all(engine, {brief, whole, whole});
      EXPECT_LT(mean_distance(logprobs_of(*answers[1]), logprobs_of(whole)), 0.01);
      EXPECT_LT(mean_distance(logprobs_of(*answers[2]), logprobs_of(whole)), 0.01);
    }
  });
}

TEST(Recall, ARequestWithNoRoomForASketchOrNoNeedRunsWithout) {
  const auto cramped = generate(recalling_model(), {.pool_pages = 11}, recalling(100));
  EXPECT_EQ(cramped->outcome.recall, 0);
  EXPECT_TRUE(all_near(logprobs_of(*cramped), logprobs_of(recalling(0)), 1e-4));
  SequenceRequest kept_whole = recalling(100);
  kept_whole.settings.options.budget = 4000;
  EXPECT_EQ(generate(recalling_model(), {}, kept_whole)->outcome.recall, 0);
}

}  // namespace
}  // namespace sfi::test
