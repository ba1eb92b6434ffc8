// Counts the bytes that reach the transport.
#include <atomic>

#include "tests/support/checks.h"
#include "tests/support/cluster.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

struct Counts {
  std::atomic<int64_t> calls = 0, bytes = 0;
};

class CountingTransport : public TensorTransport {
 public:
  CountingTransport(std::unique_ptr<TensorTransport> inner, Counts& counts)
      : inner_(std::move(inner)), counts_(counts) {}

  void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous) override {
    ++counts_.calls;
    counts_.bytes += to_next.size();
    inner_->pass(ranks, to_next, from_previous);
  }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    ++counts_.calls;
    for (const Transfer& send : sends) counts_.bytes += send.bytes.size();
    inner_->exchange(sends, receives);
  }

 private:
  std::unique_ptr<TensorTransport> inner_;
  Counts& counts_;
};

struct Moved {
  int64_t calls, bytes;
  Outcome outcome;
};

constexpr int32_t kGap = 8;

Moved generate_counted(Mode mode, int32_t context, int32_t max_tokens, int num_ranks,
                       int32_t recall = 0) {
  SequenceRequest request = tiny_request(mode, 2, max_tokens);
  request.settings.options.recall = recall;
  prepend_synthetic(request, context);
  request.settings.options.min_gap = request.settings.options.max_gap = kGap;
  Counts counts;
  const ClusterSettings settings{
      .num_ranks = num_ranks, .pool_pages = 140, .wrap_transport = [&](auto inner) {
        return std::make_unique<CountingTransport>(std::move(inner), counts);
      }};
  const Outcome outcome = generate(tiny_model(), settings, request)->outcome;
  return {counts.calls, counts.bytes, outcome};
}

TEST(Traffic, FastStepsNeverTouchTheTransport) {
  for (const int32_t recall : {0, 100}) {
    const Moved one = generate_counted(Mode::sfi, 16384, 2, 3, recall);
    const Moved seven = generate_counted(Mode::sfi, 16384, kGap, 3, recall);
    ASSERT_EQ(one.outcome.fast_steps, 1);
    ASSERT_EQ(seven.outcome.fast_steps, 7);
    ASSERT_EQ(seven.outcome.recall, recall);
    EXPECT_GT(one.bytes, 0);
    EXPECT_EQ(seven.calls, one.calls);
    EXPECT_EQ(seven.bytes, one.bytes);
  }
}

TEST(Traffic, ASlowStepMovesTheSameAt16KAnd64KTheGatherAside) {
  for (const Mode mode : {Mode::sfi, Mode::dense}) {
    for (const int num_ranks : {2, 3}) {
      const Moved prefill = generate_counted(mode, 16384, mode == Mode::sfi ? 2 : 1, num_ranks);
      const Moved at_16k = generate_counted(mode, 16384, kGap + 2, num_ranks);
      const Moved at_64k = generate_counted(mode, 65536, kGap + 2, num_ranks);
      const Traffic& traffic = at_16k.outcome.traffic;
      EXPECT_GT(traffic.ring_bytes, 0);
      EXPECT_EQ(at_64k.outcome.traffic.ring_bytes, traffic.ring_bytes);
      EXPECT_EQ(traffic.gather_bytes == 0, mode == Mode::dense);

      // What a response reports is what crossed after the prefill.
      EXPECT_EQ(traffic.ring_bytes + traffic.gather_bytes, at_16k.bytes - prefill.bytes);
      EXPECT_EQ(at_64k.bytes - at_64k.outcome.traffic.gather_bytes - traffic.ring_bytes,
                generate_counted(mode, 65536, mode == Mode::sfi ? 2 : 1, num_ranks).bytes);
    }
  }
}

}  // namespace
}  // namespace sfi::test
