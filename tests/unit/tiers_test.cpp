// The engine with its pages spread over the tiers.
#include <atomic>

#include "tests/support/answers.h"
#include "tests/support/delays.h"

namespace sfi::test {
namespace {

constexpr const char* kReadBytes = "sfi_tier_read_bytes_total";

// A page is read from its buffer until its write ends, which may take any time. So only a rank with
// more cold pages than this is sure to read the disk.
int64_t num_write_buffers(const ByTier& pages) {
  return StreamBuffers(PageLayout(tiny_model().config()), pages).num_writes;
}

ClusterSettings tiered(int num_ranks, const ByTier& pages) {
  return {.num_ranks = num_ranks,
          .pool_pages = pages.device,
          .host_pages = pages.host,
          .disk_pages = pages.disk,
          .change_store = [](int, StoreSettings& store) { store.disk.hook = slow_disk(200); },
          .wrap_device = with_late_copies};
}

struct Seen {
  std::vector<float> logits;
  std::vector<std::vector<int32_t>> selected;
  int64_t cold_bytes = 0;
};

Seen feed(const Checkpoint& model, ClusterSettings settings, const SequenceRequest& request) {
  Observations observed;
  force_tokens(observed, request.prompt_end(),
               Random(9).integers(request.settings.max_tokens, 32, 64));
  settings.observations = &observed;
  Seen seen;
  with_engine(model, settings, [&](Engine& engine) {
    generate_all(engine, {request});
    engine.erase_idle_pages({});  // waits for the last report
    seen.cold_bytes = metric(engine, kReadBytes);
  });
  for (const auto& [position, row] : observed.logits)
    seen.logits.insert(seen.logits.end(), row.begin(), row.end());
  seen.selected = observed.selected;
  return seen;
}

// In these seeded cases no score is near enough to a tie for rounding to change a support.
TEST(Tiers, AnySplitGivesWhatNoneGives) {
  int num_runs = 0;
  for (const Mode mode : {Mode::dense, Mode::sfi}) {
    SequenceRequest request = tiny_request(mode, 1010, 30);
    prepend_synthetic(request, 20 * kPageTokens);
    const Seen whole = feed(tiny_model(), {}, request);
    for (const int num_ranks : {1, 3}) {
      for (const ByTier& pages :
           std::vector<ByTier>{{3, 30, 0}, {3, 0, 30}, {4, 2, 30}, {22 / num_ranks, 0, 30}}) {
        SCOPED_TRACE(fmt::format("{}, {} rank(s), {}+{}", mode_name(mode), num_ranks, pages.device,
                                 pages.host));
        ClusterSettings settings = tiered(num_ranks, pages);
        if (++num_runs % 3 == 0) settings.wrap_device = {};  // the disk then reads in place
        const Seen split = feed(tiny_model(), settings, request);
        EXPECT_GT(split.cold_bytes, 0);
        EXPECT_EQ(split.selected, whole.selected);
        EXPECT_TRUE(all_near(split.logits, whole.logits, 0.01));
      }
    }
  }
}

// The GPU rounds its weights of attention to bf16, each call in its own way. So the support is all
// of the context here: any cold row that is gathered wrongly shows, and no near-tie does.
TEST(Tiers, AnySplitGivesWhatNoneGivesOnAGpu) {
  const DeviceKind* device = find_device_kind("EmulatedCuda");
  if (device == nullptr) GTEST_SKIP() << "this build has no CUDA";
  const Checkpoint model = TinyCheckpoint(Json{{"head_dim", 64}}).load();
  for (const Mode mode : {Mode::dense, Mode::sfi}) {
    SequenceRequest request = tiny_request(mode, 20, 10);
    prepend_synthetic(request, 6 * kPageTokens);
    request.settings.options.budget = 2000;
    const Seen whole = feed(model, {.device = *device}, request);
    const int64_t working = mode == Mode::sfi ? 7 : 0;
    for (const auto& [num_ranks, pages] :
         {std::pair{1, ByTier{working + 2, 2, 9}}, {2, {working + 1, 0, 9}}}) {
      ClusterSettings settings = tiered(num_ranks, pages);
      settings.device = *device;
      settings.wrap_device = {};
      const Seen split = feed(model, settings, request);
      EXPECT_GT(split.cold_bytes, 0);
      EXPECT_TRUE(all_near(split.logits, whole.logits, 0.15));
    }
  }
}

std::vector<SequenceRequest> four_requests() {
  std::vector<SequenceRequest> requests;
  for (int i = 0; i < 4; ++i) {
    SequenceRequest request =
        tiny_request(i == 1 ? Mode::dense : Mode::sfi, 1200 + 150 * i, 25, i / 3);
    request.settings.sampling.logprobs = true;
    requests.push_back(with_names(request));  // the first three share their start
  }
  return requests;
}

void expect_four_right_answers(const ClusterSettings& settings) {
  std::vector<std::shared_ptr<Recorder>> expected;
  with_engine(tiny_model(), {},
              [&](Engine& engine) { expected = generate_all(engine, four_requests()); });
  with_engine(tiny_model(), settings, [&](Engine& engine) {
    const auto actual = generate_all(engine, four_requests());
    for (size_t i = 0; i < actual.size(); ++i) expect_same_answer(*actual[i], *expected[i]);
    EXPECT_GT(metric(engine, kReadBytes), 0);
  });
}

TEST(Tiers, FourRequestsInATinyDeviceTierWithCopiesDelayed) {
  expect_four_right_answers(tiered(1, {10, 2, 20}));
  expect_four_right_answers(tiered(2, {4, 1, 20}));
}

TEST(Tiers, OneRankWithSlowerStorageAndASmallerPool) {
  ClusterSettings settings = tiered(3, {3, 3, 20});
  settings.change_store = [](int rank, StoreSettings& store) {
    if (rank != 1) return;
    store.pages = {3, 0, 3};
    store.disk.hook = slow_disk(3000);
  };
  expect_four_right_answers(settings);
}

// With 20 + 1 pages of context and 1 of working set.
int64_t cold_bytes_for(int32_t max_tokens, const ByTier& pages) {
  SequenceRequest request = tiny_request(Mode::sfi, 2, max_tokens);
  prepend_synthetic(request, 20 * kPageTokens);
  request.settings.options.min_gap = request.settings.options.max_gap = 60;
  return feed(tiny_model(), tiered(1, pages), request).cold_bytes;
}

TEST(Tiers, FastStepsReadNoColdByteAndASlowStepReadsEachOnce) {
  const int64_t page_bytes = PageLayout(tiny_model().config()).page_bytes();
  const ByTier pages{12, 4, 20};
  EXPECT_EQ(cold_bytes_for(2, pages), 10 * page_bytes);
  EXPECT_EQ(cold_bytes_for(60, pages), 10 * page_bytes);
  EXPECT_EQ(cold_bytes_for(62, pages), 20 * page_bytes);
}

TEST(Tiers, ALayerTooLargeToStayStagedIsReadAtMostTwice) {
  const int64_t cold_bytes = 19 * PageLayout(tiny_model().config()).page_bytes();
  EXPECT_THAT(cold_bytes_for(60, {3, 0, 20}),
              testing::AllOf(testing::Gt(cold_bytes), testing::Le(2 * cold_bytes)));
}

TEST(Tiers, SyntheticPagesReachASlowDiskBeforeAStepReadsThem) {
  ClusterSettings settings = tiered(1, {3, 0, 20});
  settings.change_store = [](int, StoreSettings& store) { store.disk.hook = slow_disk(10'000); };
  SequenceRequest request = tiny_request(Mode::dense, 2, 2);
  prepend_synthetic(request, 8 * kPageTokens);
  with_engine(tiny_model(), settings, [&](Engine& engine) {
    generate_all(engine, {request});
    EXPECT_EQ(metric(engine, std::string(kReadBytes) + R"({tier="disk"})"),
              int64_t{2} * 6 * PageLayout(tiny_model().config()).page_bytes());
  });
}

TEST(Tiers, OnePassOverColdPagesServesAllTheQuestions) {
  const auto bytes_for = [](int num_questions) {
    const ByTier pages{2 + num_questions, 0, 30};
    const int64_t prompt_tokens = (num_write_buffers(pages) + 4) * kPageTokens + 1;
    std::vector<SequenceRequest> requests;
    for (int i = 0; i < num_questions; ++i) {
      SequenceRequest request = with_names(tiny_request(Mode::dense, prompt_tokens, 10));
      request.prompt.back() = i;
      requests.push_back(request);
    }
    int64_t bytes = 0;
    with_engine(tiny_model(), tiered(1, pages), [&](Engine& engine) {
      generate_all(engine, {requests[0]});
      const int64_t before = metric(engine, kReadBytes);
      int64_t shares_of_disk = 0;
      for (const auto& recorder : generate_all(engine, requests))
        shares_of_disk += recorder->outcome.disk_bytes;
      bytes = metric(engine, kReadBytes) - before;
      EXPECT_GT(shares_of_disk, 0);
      EXPECT_LE(shares_of_disk, bytes);
    });
    return static_cast<double>(bytes);
  };
  EXPECT_NEAR(bytes_for(4) / bytes_for(1), 1, 0.15);
}

TEST(Tiers, AHitOnTheOldestPagesOfFullTiersKeepsThem) {
  with_engine(tiny_model(), tiered(1, {3, 3, 7}), [](Engine& engine) {
    const auto cached_pages = [&](uint64_t seed, int64_t num_pages) {
      const SequenceRequest request =
          with_names(tiny_request(Mode::dense, num_pages * kPageTokens + 1, 1, seed));
      return generate_all(engine, {request})[0]->outcome.cached_tokens / kPageTokens;
    };
    EXPECT_EQ(cached_pages(0, 5), 0);
    EXPECT_EQ(cached_pages(1, 6), 0);
    EXPECT_EQ(cached_pages(0, 9), 5);
    EXPECT_EQ(cached_pages(0, 9), 9);
  });
}

TEST(Tiers, WhatCanNeverFitIsRefusedWithItsBytesAndTheFlag) {
  with_engine(tiny_model(), tiered(1, {3, 2, 4}), [](Engine& engine) {
    SequenceRequest request = tiny_request(Mode::sfi, 7 * kPageTokens, 1);
    EXPECT_THAT(
        refusal([&] { generate_all(engine, {request}); }),
        testing::AllOf(testing::HasSubstr("needs 1.7 MiB"), testing::HasSubstr("--kv-disk")));
    request = tiny_request(Mode::sfi, 600, 1);
    request.settings.options.budget = 500;
    EXPECT_THAT(
        refusal([&] { generate_all(engine, {request}); }),
        testing::AllOf(testing::HasSubstr("working set"), testing::HasSubstr("--kv-device")));
  });
}

// Reads of rank 1 fail while the count is positive.
ClusterSettings with_failing_reads(const ByTier& pages, std::atomic<int>& num_failures) {
  ClusterSettings settings = tiered(2, pages);
  settings.change_store = [&](int rank, StoreSettings& store) {
    store.disk.hook = [&, rank](Access access) {
      return rank != 1 || access != Access::read || num_failures.fetch_sub(1) <= 0;
    };
  };
  return settings;
}

TEST(Tiers, AReadErrorUnderALiveSequenceChangesNoToken) {
  const ByTier pages{3, 0, 20};
  const int64_t pages_per_rank = pages.device + num_write_buffers(pages) + 1;
  for (const Mode mode : {Mode::dense, Mode::sfi}) {
    SequenceRequest request =
        with_names(tiny_request(mode, 2 * pages_per_rank * kPageTokens - 60, 40));
    request.settings.sampling.logprobs = true;
    const auto expected = generate(tiny_model(), {}, request);
    std::atomic<int> num_failures = 0;
    with_engine(tiny_model(), with_failing_reads(pages, num_failures), [&](Engine& engine) {
      const auto recorder = std::make_shared<Recorder>();
      recorder->on_each = [&](const GeneratedToken&) {
        if (recorder->tokens.size() == 10) num_failures = 6;
        return true;
      };
      engine.submit({{request, recorder}});
      recorder->outcome = recorder->wait();
      expect_same_answer(*recorder, *expected);
      EXPECT_GT(metric(engine, "sfi_recoveries_total"), 0);
    });
  }
}

TEST(Tiers, ADiskThatAlwaysFailsFailsOnlyWhatNeedsIt) {
  for (const Access failing : {Access::read, Access::write}) {
    ClusterSettings settings = tiered(1, {4, 0, 40});
    settings.change_store = [&](int, StoreSettings& store) {
      store.disk.hook = [&](Access access) { return access != failing; };
    };
    with_engine(tiny_model(), settings, [&](Engine& engine) {
      try {
        generate_all(engine, {with_names(tiny_request(Mode::sfi, 4000, 5))});
        ADD_FAILURE() << "it was answered";
      } catch (const PeerError& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("--kv-dir"));
      }
      EXPECT_EQ(generate_all(engine, {tiny_request(Mode::sfi, 300, 5)})[0]->tokens.size(), 5);
    });
  }
}

}  // namespace
}  // namespace sfi::test
