// Ranks in groups give the answers of one rank. The model has three KV heads, so a group of 3
// divides them, one of 2 shares them all, and one of 6 does both.
#include <fstream>

#include "tests/support/answers.h"
#include "tests/support/temp_folder.h"

namespace sfi::test {
namespace {

constexpr std::array<std::pair<int, int>, 5> kLayouts{{{2, 2}, {3, 3}, {4, 2}, {6, 3}, {6, 6}}};

using Answers = std::vector<std::shared_ptr<Recorder>>;

Answers answer_on(const ClusterSettings& settings, const std::vector<SequenceRequest>& requests,
                  const Checkpoint& model = tiny_model()) {
  Answers answers;
  with_engine(model, settings, [&](Engine& engine) { answers = generate_all(engine, requests); });
  return answers;
}

void expect_same_in_all_layouts(const std::vector<SequenceRequest>& requests,
                                ClusterSettings settings = {},
                                const Checkpoint& model = tiny_model()) {
  const Answers expected = answer_on({}, requests, model);
  for (const auto& [num_ranks, group_size] : kLayouts) {
    SCOPED_TRACE(describe_layout(num_ranks, group_size));
    settings.num_ranks = num_ranks;
    settings.group_size = group_size;
    for (size_t i = 0; const auto& actual : answer_on(settings, requests, model)) {
      EXPECT_EQ(actual->outcome.approximated_tokens, expected[i]->outcome.approximated_tokens);
      expect_same_answer(*actual, *expected[i++]);
    }
  }
}

SequenceRequest with_wrong_drafts(SequenceRequest request) {
  request.make_drafter = scripted_drafts({.count = 4, .acceptance = 0.7F});
  return request;
}

TEST(Groups, ABatchOfAllModesGivesWhatOneRankGives) {
  expect_same_in_all_layouts(
      {tiny_request(Mode::dense, 530, 8), tiny_request(Mode::sfi, 600, 16, 1),
       with_wrong_drafts(tiny_request(Mode::exact, 300, 16, 2)), tiny_request(Mode::sfi, 1, 9, 3),
       tiny_request(Mode::sfi, 250, 12, 4)});
}

TEST(Groups, ExpertsAreCutToo) {
  expect_same_in_all_layouts({tiny_request(Mode::sfi, 40, 8)}, {},
                             TinyCheckpoint(tiny_experts()).load());
}

TEST(Groups, SeededSamplingWithFiltersAndPenaltiesGivesTheSameTokens) {
  std::vector<SequenceRequest> requests;
  for (const Sampling& sampling : {Sampling{.temperature = 2},
                                   {.temperature = 2, .top_p = 0.8F, .top_k = 30},
                                   {.temperature = 3, .top_p = 0.5F, .min_p = 0.1F}}) {
    SequenceRequest& request = requests.emplace_back(tiny_request(Mode::sfi, 20, 12));
    request.settings.sampling = sampling;
    request.settings.sampling.logprobs = true;
    request.settings.penalties = {.frequency = 0.5F, .repetition = 1.2F};
  }
  expect_same_in_all_layouts(requests);
}

TEST(Groups, TheLikeliestTokensComeFromAllMembers) {
  SequenceRequest request = tiny_request(Mode::dense, 20, 1);
  request.settings.sampling.num_top_logprobs = kMaxTopLogprobs;
  const Sampled expected = answer_on({}, {request})[0]->tokens[0].sampled;
  const Sampled actual = answer_on({6, 6}, {request})[0]->tokens[0].sampled;
  ASSERT_EQ(actual.num_top, kMaxTopLogprobs);
  for (int i = 0; i < kMaxTopLogprobs; ++i) {
    EXPECT_EQ(actual.top[i].token, expected.top[i].token);
    EXPECT_NEAR(actual.top[i].logprob, expected.top[i].logprob, 0.01);
  }
}

TEST(Groups, TheAuthorsSelectorAndRecallWork) {
  SequenceRequest authors = tiny_request(Mode::sfi, 600, 12);
  authors.settings.options.selector = kAuthorsSelector;
  SequenceRequest recalling = tiny_request(Mode::sfi, 800, 12, 1);
  recalling.settings.options.recall = 1024;  // all that is dropped, so that no near tie matters
  recalling.settings.options.has_own_recall = true;
  expect_same_in_all_layouts({authors, recalling});
}

TEST(Groups, PagesSpillToTheHostAndTheDisk) {
  expect_same_in_all_layouts({tiny_request(Mode::sfi, 2100, 10)},
                             {.pool_pages = 3, .host_pages = 1, .disk_pages = 12});
}

TEST(Groups, NoKvIsStoredTwice) {
  SequenceRequest request = with_names(tiny_request(Mode::dense, 4 * kPageTokens + 5, 1));
  for (const auto& [num_ranks, group_size] : kLayouts) {
    with_engine(tiny_model(), {num_ranks, group_size}, [&](Engine& engine) {
      generate_all(engine, {request});
      engine.erase_idle_pages({.used_before = 1});  // waits for a round that frees the last page
      int64_t bytes = 0;
      for (const RankStatus& rank : engine.status().ranks)
        bytes += rank.num_pages.device * engine.settings().page_bytes;
      EXPECT_EQ(bytes, 4 * PageLayout(tiny_model().config()).page_bytes());
    });
  }
}

TEST(Groups, FastStepsTalkOnlyWithinTheGroupAndSendNoRowOfLogits) {
  const Checkpoint model = TinyCheckpoint(Json{{"vocab_size", 30'000}}).load();
  const auto sent = [&](int32_t num_fast_steps) {
    SequenceRequest request = tiny_request(Mode::sfi, 600, 1 + num_fast_steps);
    request.settings.options.min_gap = request.settings.options.max_gap = 50;
    request.settings.sampling = {.temperature = 1, .top_p = 0.9F, .top_k = 1000};
    std::pair<int64_t, int64_t> bytes;
    with_engine(model, {6, 3}, [&](Engine& engine) {
      generate_all(engine, {request});
      bytes.second = metric(engine, R"(sfi_link_bytes_total{link="group"})");
      bytes.first = metric(engine, "sfi_link_bytes_total") - bytes.second;
    });
    return bytes;
  };
  const auto few = sent(2), many = sent(12);
  EXPECT_EQ(many.first, few.first);
  const int64_t by_each_in_a_step = (many.second - few.second) / 10 / 3;
  EXPECT_GT(by_each_in_a_step, 0);
  EXPECT_LT(by_each_in_a_step, 10'000 * sizeof(float));
}

TEST(Groups, SequencesGoToDifferentGroupsBeforeTheyShareOne) {
  with_engine(tiny_model(), {4, 2}, [&](Engine& engine) {
    std::vector<int64_t> decoding;
    const auto first = std::make_shared<Recorder>(), second = std::make_shared<Recorder>();
    first->on_each = [&](const GeneratedToken&) {
      decoding.assign(2, 0);
      for (int rank = 0; const RankStatus& status : engine.status().ranks)
        decoding[engine.mesh().group_of(rank++)] += status.num_decoding;
      return true;
    };
    engine.submit(
        {{tiny_request(Mode::dense, 5, 3), first}, {tiny_request(Mode::dense, 5, 9), second}});
    first->wait();
    second->wait();
    EXPECT_THAT(decoding, testing::ElementsAre(1, 1));
  });
}

class StoredInGroups : public testing::Test {
 protected:
  int64_t cached_pages(int num_ranks, int group_size) const {
    const Answers answers = answer_on({.num_ranks = num_ranks,
                                       .group_size = group_size,
                                       .disk_pages = 40,
                                       .kv_dir = folder_.path()},
                                      {request_});
    expect_same_answer(*answers[0], *expected_);
    return answers[0]->outcome.cached_tokens / kPageTokens;
  }

  TempFolder folder_;
  const SequenceRequest request_ = with_names(tiny_request(Mode::sfi, 4 * kPageTokens + 40, 6));
  const std::shared_ptr<Recorder> expected_ = answer_on({}, {request_})[0];
};

TEST_F(StoredInGroups, PagesAreHitsUnderTheSplitThatMadeThem) {
  for (const int64_t expected : {0, 4}) {
    EXPECT_EQ(cached_pages(6, 1), expected);
    EXPECT_EQ(cached_pages(6, 3), expected);
    EXPECT_EQ(cached_pages(6, 6), expected);
  }
}

TEST_F(StoredInGroups, APageThatOneMemberLacksIsAMiss) {
  cached_pages(6, 3);
  std::filesystem::remove_all(folder_.path() / "rank-4");
  EXPECT_LE(cached_pages(6, 3), 2);
  EXPECT_EQ(cached_pages(6, 3), 4);
}

TEST_F(StoredInGroups, APageThatIsDamagedOnOneMemberIsComputedAgain) {
  cached_pages(3, 3);
  const std::filesystem::path file = KvFolder::list_files(folder_.path()).at(1);
  const FileGeometry geometry =
      FileGeometry::of(PageLayout(Share{{3, 3}}.cut(tiny_model().config())));
  std::fstream(file, std::ios::in | std::ios::out).seekp(geometry.block_offset(2, 1)) << "damage";
  EXPECT_EQ(cached_pages(3, 3), 2);
  EXPECT_EQ(cached_pages(3, 3), 4);
}

TEST(Groups, TheEmulatedGpuGivesWhatTheCpuGives) {
  const DeviceKind* gpu = find_device_kind("EmulatedCuda");
  if (gpu == nullptr) GTEST_SKIP() << "this build has no CUDA back end";
  const Checkpoint model =
      TinyCheckpoint(Json{{"head_dim", 64}, {"num_key_value_heads", 2}}).load();
  std::vector<SequenceRequest> requests;
  for (int seed = 0; seed < 3; ++seed) {
    SequenceRequest& request =
        requests.emplace_back(tiny_request(Mode::sfi, 9, 8 + 3 * seed, seed));
    request.forced = Random(seed).integers(request.settings.max_tokens, 32, 64);
  }
  const Answers expected = answer_on({}, requests, model);
  const Answers actual =
      answer_on({.num_ranks = 4, .group_size = 4, .device = *gpu}, requests, model);
  for (size_t i = 0; i < requests.size(); ++i) {
    ASSERT_EQ(actual[i]->ids(), expected[i]->ids());
    for (size_t at = 0; at < actual[i]->tokens.size(); ++at) {
      // Products in bf16 move these by hundredths; a wrong row or slot, by units.
      EXPECT_NEAR(actual[i]->tokens[at].sampled.chosen.logprob,
                  expected[i]->tokens[at].sampled.chosen.logprob, 0.15);
    }
  }
}

}  // namespace
}  // namespace sfi::test
