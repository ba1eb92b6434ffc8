// Exact mode against dense mode.
#include <iostream>

#include "tests/support/answers.h"
#include "worker/slow/step_layout.h"

namespace sfi::test {
namespace {

constexpr double kLogitRounding = 0.01;

SequenceRequest as_dense(SequenceRequest request) {
  request.settings.options.mode = Mode::dense;
  return request;
}

SequenceRequest random_exact_request(Random& random, uint64_t seed) {
  SequenceRequest request =
      tiny_request(Mode::exact, random.between(1, 1500), random.between(1, 60), seed);
  SequenceSettings& settings = request.settings;
  settings.options.budget = 16 << random.between(0, 4);
  // A random model's drafts are right only while little is dropped.
  if (random.chance(0.4))
    request.prompt.resize(std::min<size_t>(request.prompt.size(), settings.options.budget));
  settings.options.max_gap = random.between(1, 40);
  settings.sampling.temperature = random.chance(0.5) ? 0 : 0.8F;
  settings.sampling.seed = seed;
  settings.ignore_eos = random.chance(0.5);
  if (random.chance(0.4)) settings.penalties = {0.5F, 0.4F, 1.3F};
  if (random.chance(0.8)) request.make_drafter = scripted_drafts({random.between(1, 12)});
  return with_names(request);
}

// How far dense's token at `step` was ahead of `other`, after penalties and noise.
double dense_lead(const SequenceRequest& request, const std::vector<Token>& dense, size_t step,
                  Token other) {
  Observations seen;
  force_tokens(seen, request.prompt_end(), dense);
  generate(tiny_model(), {.observations = &seen}, as_dense(request));
  const auto position = static_cast<int32_t>(request.prompt_end() - 1 + step);
  std::vector<float> logits = seen.logits.at(position);
  LogitEdits edits(request.settings.penalties, request.edits);
  for (size_t i = 0; i < step; ++i) edits.note_generated(dense[i]);
  for (const LogitEdit& edit : edits.edits()) logits[edit.token] = edit.apply(logits[edit.token]);
  const Sampling& sampling = request.settings.sampling;
  const auto score = [&](Token token) {
    const double unit = random_unit(random_bits(sampling.seed, position), token);
    return logits[token] - sampling.temperature * std::log(-std::log(unit));
  };
  return score(dense[step]) - score(other);
}

enum class Source : uint8_t { fast_steps, copies, spoilt_copies, any };

// A random model copies nothing, so it is made to: a bias confines it to three tokens, as is its
// prompt.
void make_repetitive(SequenceRequest& request, Source source) {
  for (Token& token : request.prompt) token %= 3;
  LogitEdits edits({});
  for (Token token = 0; token < 3; ++token) edits.add_bias(token, 60);
  request.edits = std::make_shared<std::vector<LogitEdit>>(edits.edits());
  request = with_names(request);
  request.make_drafter = {};
  if (source != Source::any)
    request.make_drafter =
        scripted_drafts({0, source == Source::copies ? 1 : 0.5F, 0, false, true});
}

class ExactBySource : public testing::TestWithParam<Source> {};
INSTANTIATE_TEST_SUITE_P(All, ExactBySource,
                         testing::Values(Source::fast_steps, Source::copies, Source::spoilt_copies,
                                         Source::any));

TEST_P(ExactBySource, EqualsDenseOnTwoHundredCases) {
  const bool copies = GetParam() != Source::fast_steps;
  Random random(0);
  int64_t num_ties = 0, num_drafted = 0, num_accepted = 0, num_copied = 0;
  for (uint64_t batch = 0; batch < 40; ++batch) {
    std::vector<SequenceRequest> requests(5);
    for (uint64_t i = 0; i < 5; ++i) {
      requests[i] = random_exact_request(random, 5 * batch + i);
      if (copies) make_repetitive(requests[i], GetParam());
    }
    ClusterSettings settings{.num_ranks = batch % 2 == 0 ? 1 : 3};
    if (copies) settings.engine.scheduler.fixed_speeds = {1e9, 1e14};  // rows cost nothing
    if (batch % 8 >= 2) settings.pool_pages = 5;
    if (batch % 8 >= 2) (batch % 8 < 4 ? settings.host_pages : settings.disk_pages) = 40;
    if (batch % 8 >= 6) settings.host_pages = 2;
    std::vector<std::shared_ptr<Recorder>> answers;
    with_engine(tiny_model(), settings,
                [&](Engine& engine) { answers = generate_all(engine, requests); });
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(5 * batch + i);
      const auto dense = generate(tiny_model(), {}, as_dense(requests[i]));
      const std::vector<Token> own = answers[i]->ids(), expected = dense->ids();
      const auto [at, other] = std::ranges::mismatch(own, expected);
      const size_t step = at - own.begin();
      for (size_t j = 0; j < step; ++j)
        EXPECT_NEAR(answers[i]->tokens[j].sampled.chosen.logprob,
                    dense->tokens[j].sampled.chosen.logprob, kLogitRounding);
      ASSERT_EQ(at == own.end(), other == expected.end());
      if (at != own.end()) {
        EXPECT_LT(std::abs(dense_lead(requests[i], expected, step, *at)), kLogitRounding);
        ++num_ties;
      }
      EXPECT_EQ(answers[i]->outcome.approximated_tokens, 0);
      num_drafted += answers[i]->outcome.drafted;
      num_accepted += answers[i]->outcome.fast_steps;
      num_copied += answers[i]->outcome.copied_tokens;
    }
  }
  std::cout << num_accepted << " of " << num_drafted << " drafts accepted, " << num_copied
            << " of them copied; " << num_ties << " near-ties\n";
  EXPECT_GT(num_accepted, GetParam() == Source::spoilt_copies ? 300 : 1000);
  EXPECT_GE(num_copied, copies ? 300 : 0);
  EXPECT_GT(num_drafted - num_accepted, 1000);
  EXPECT_LE(num_ties, 5);
}

// With all of the context in the support every draft is right, unless the working set keeps a row
// of one that was rejected. Half are spoilt on rank 0, after fast steps have stored their KV.
TEST(Exact, RejectedDraftsLeaveNothingBehind) {
  for (const int num_ranks : {1, 3}) {
    SequenceRequest request = tiny_request(Mode::exact, 230, 300);
    request.settings.options = {.mode = Mode::exact, .budget = 1000, .max_gap = 20};
    request.settings.penalties = {0.5F, 0.4F, 1.3F};
    request.make_drafter = scripted_drafts({9});
    const auto dense = generate(tiny_model(), {}, as_dense(request));
    const auto all = generate(tiny_model(), {.num_ranks = num_ranks}, request);
    EXPECT_EQ(all->outcome.drafted, all->outcome.fast_steps);
    EXPECT_EQ(all->outcome.slow_steps, 31);
    request.make_drafter = scripted_drafts({9, 0.5F});
    const auto half = generate(tiny_model(), {.num_ranks = num_ranks}, request);
    EXPECT_GT(half->outcome.drafted, 5 * half->outcome.fast_steps);
    EXPECT_EQ(half->ids(), dense->ids());
    EXPECT_EQ(all->ids(), dense->ids());
  }
}

// Knows the answer, and proposes far too much of it.
class Oracle : public Drafter {
 public:
  explicit Oracle(std::vector<Token> answer) : answer_(std::move(answer)) {}

  int32_t count_fast_drafts(const DraftCosts& /*costs*/) const override { return 0; }
  void propose(const SequenceText& text, const DraftCosts& /*costs*/,
               std::vector<Token>& drafts) override {
    drafts.assign(answer_.begin() + std::ssize(text.answer), answer_.end());
    drafts.resize(1000);
  }
  void observe(int32_t /*num_drafted*/, int32_t /*num_accepted*/) override {}

 private:
  std::vector<Token> answer_;
};

TEST(Exact, ChecksDraftsThatNoFastStepMade) {
  SequenceRequest request = tiny_request(Mode::exact, 500, 50);
  request.settings.options.max_gap = 20;
  request.settings.penalties = {0.5F, 0.4F, 1.3F};
  const std::vector<Token> dense = generate(tiny_model(), {}, as_dense(request))->ids();
  request.make_drafter = [&] { return std::make_unique<Oracle>(dense); };
  for (const int num_ranks : {1, 3}) {
    const auto exact = generate(tiny_model(), {.num_ranks = num_ranks}, request);
    EXPECT_EQ(exact->ids(), dense);
    EXPECT_EQ(exact->outcome.slow_steps, 4);
    EXPECT_EQ(exact->outcome.traffic.gather_bytes, 0);
  }
}

// Drafts with fast steps for every other ten tokens.
class Fitful : public Drafter {
 public:
  int32_t count_fast_drafts(const DraftCosts& /*costs*/) const override {
    return num_tokens_ / 10 % 2 == 1 ? 3 : 0;
  }
  void propose(const SequenceText& /*text*/, const DraftCosts& /*costs*/,
               std::vector<Token>& /*drafts*/) override {}
  void observe(int32_t /*num_drafted*/, int32_t num_accepted) override {
    num_tokens_ += num_accepted + 1;
  }

 private:
  int32_t num_tokens_ = 0;
};

TEST(Exact, AWorkingSetThatIsTakenAgainDraftsAsWellAsTheFirst) {
  // The context takes one of the working set's pages while those are given back.
  SequenceRequest request = tiny_request(Mode::exact, kPageTokens - 27, 100);
  request.settings.options.budget = 1000;  // all of it, so that every draft is right
  request.make_drafter = [] { return std::make_unique<Fitful>(); };
  for (const int num_ranks : {1, 3}) {
    const auto exact = generate(tiny_model(), {.num_ranks = num_ranks}, request);
    EXPECT_EQ(exact->ids(), generate(tiny_model(), {}, as_dense(request))->ids());
    EXPECT_GT(exact->outcome.drafted, 30);
    EXPECT_EQ(exact->outcome.fast_steps, exact->outcome.drafted);
  }
}

TEST(Exact, SelectsOnceInMinGapTokensWhileItsDraftsAreRight) {
  const auto num_selections = [](float acceptance) {
    SequenceRequest request = tiny_request(Mode::exact, 600, 50);
    request.settings.options.min_gap = 16;
    request.settings.options.max_gap = 64;
    request.forced.assign(50, 7);
    request.make_drafter = scripted_drafts({3, acceptance});
    Observations seen;
    generate(tiny_model(), {.observations = &seen}, request);
    return std::ssize(seen.evidence) / tiny_model().config().num_layers();
  };
  EXPECT_EQ(num_selections(1), 3);
  EXPECT_EQ(num_selections(0), 48);
}

TEST(Exact, SelectsForAHistogramEvenIfItNeverDrafts) {
  const auto num_selections = [](int32_t num_bins) {
    SequenceRequest request = tiny_request(Mode::exact, 600, 50);
    request.settings.options.min_gap = 16;
    request.settings.support_bins = {num_bins, 600};
    request.make_drafter = scripted_drafts({0});
    Observations seen;
    EXPECT_EQ(generate(tiny_model(), {.observations = &seen}, request)->ids(),
              generate(tiny_model(), {}, as_dense(request))->ids());
    return std::ssize(seen.evidence) / tiny_model().config().num_layers();
  };
  EXPECT_EQ(num_selections(0), 0);
  EXPECT_EQ(num_selections(8), 3);
}

// Each round bans a pair from the last answer. The first starts in the prompt.
TEST(Exact, DraftsAndTheirChecksObeyBannedSequences) {
  const TinyCheckpoint tiny;
  SequenceRequest request = tiny_request(Mode::exact, 40, 30);
  request.settings.options.budget = 100;  // all of it, so that every draft is right
  request.make_drafter = scripted_drafts({5});
  Json banned = Json::array();
  std::vector<Token> answer = generate(tiny.load(), {}, request)->ids();
  for (const size_t at : {0, 3, 9}) {
    banned.push_back({at == 0 ? request.prompt.back() : answer[at - 1], answer[at]});
    tiny.folder.write("generation_config.json", Json{{"bad_words_ids", banned}}.dump());
    const Checkpoint model = tiny.load();
    const auto exact = generate(model, {.num_ranks = 2}, request);
    EXPECT_NE(exact->ids(), answer);
    answer = exact->ids();
    EXPECT_EQ(answer, generate(model, {}, as_dense(request))->ids());
    EXPECT_EQ(exact->outcome.drafted, exact->outcome.fast_steps);
  }
}

TEST(Exact, RunsInOneBatchWithTheOtherModesAndOutlivesAnEviction) {
  std::vector<SequenceRequest> requests;
  for (const Mode mode : {Mode::sfi, Mode::exact, Mode::dense, Mode::exact}) {
    SequenceRequest& request = requests.emplace_back(tiny_request(mode, 200, 330, requests.size()));
    request.settings.options.budget = 0;
    request.make_drafter = scripted_drafts({4});
  }
  ClusterSettings settings{.pool_pages = 8};
  settings.engine.scheduler.allowance = 10;
  with_engine(tiny_model(), settings, [&](Engine& engine) {
    const auto together = generate_all(engine, requests);
    EXPECT_GT(engine.status().num_evictions, 0);
    EXPECT_EQ(together[0]->ids(), generate_all(engine, {requests[0]})[0]->ids());
    for (size_t i = 1; i < requests.size(); ++i)
      EXPECT_EQ(together[i]->ids(), generate_all(engine, {as_dense(requests[i])})[0]->ids());
  });
}

TEST(Answers, TheNextTurnPrefillsOnlyWhatFollowsTheirLastFullPage) {
  for (const auto& [mode, num_ranks] :
       {std::pair{Mode::exact, 3}, {Mode::dense, 1}, {Mode::sfi, 2}}) {
    SequenceRequest request = tiny_request(mode, 260, 300);
    request.make_drafter = scripted_drafts({7, 0.7F});
    request.settings.options.budget = 2000;
    with_engine(tiny_model(), {.num_ranks = num_ranks}, [&](Engine& engine) {
      int64_t num_dense = 0;  // tokens whose KV the last turn left
      for (int turn = 0; turn < 3; ++turn) {
        const auto answer = generate_all(engine, {with_names(request)})[0];
        EXPECT_EQ(answer->outcome.cached_tokens, num_dense / kPageTokens * kPageTokens);
        expect_same_answer(*answer, *generate(tiny_model(), {}, request));
        num_dense = request.prompt_end() +
                    (mode == Mode::sfi ? -request.settings.options.prompt_rows : 299);
        std::ranges::copy(answer->ids(), std::back_inserter(request.prompt));
        request.prompt.insert(request.prompt.end(), 9, 'x');
      }
    });
  }
}

TEST(Exact, SharesAsManyPagesAsDenseMode) {
  SequenceRequest request = with_names(tiny_request(Mode::exact, 2 * kPageTokens + 3, 2));
  request.settings.options.prompt_rows = request.settings.options.recent = 32;
  with_engine(tiny_model(), {}, [&](Engine& engine) {
    generate_all(engine, {request});
    EXPECT_EQ(generate_all(engine, {request})[0]->outcome.cached_tokens, 2 * kPageTokens);
  });
}

TEST(PromptRows, AreFewerWhereTheirEvidenceWouldPassItsBound) {
  SequenceRequest request = tiny_request(Mode::sfi, 900, 8);
  request.settings.options.recent = 32;
  const auto logprob = [&](int32_t num_rows, int64_t most_bytes) {
    request.settings.options.prompt_rows = num_rows;
    ClusterSettings settings;
    settings.engine.scheduler.max_tail_evidence_bytes = most_bytes;
    return generate(tiny_model(), settings, request)->tokens[1].sampled.chosen.logprob;
  };
  const int64_t five_rows = evidence_size(tiny_model().config().heads, 5, 4) * 4;
  EXPECT_EQ(logprob(32, five_rows), logprob(5, kGiB));
  EXPECT_NE(logprob(32, kGiB), logprob(5, kGiB));
}

TEST(Exact, OnAGpuPicksWhatDenseAttentionOnTheCpuRanksFirst) {
  const DeviceKind* device = find_device_kind("EmulatedCuda");
  if (device == nullptr) GTEST_SKIP() << "this build has no CUDA";
  constexpr double kAfterBf16 = 0.15;
  const Checkpoint model = TinyCheckpoint(Json{{"head_dim", 64}}).load();
  SequenceRequest request = tiny_request(Mode::exact, 245, 30);
  request.settings.options.budget = 150;
  request.settings.options.max_gap = 20;
  request.make_drafter = scripted_drafts({17});
  const auto answer = generate(model, {.num_ranks = 2, .device = *device}, request);
  EXPECT_GT(answer->outcome.fast_steps, 3);
  EXPECT_GT(answer->outcome.drafted, answer->outcome.fast_steps);
  Observations seen;
  force_tokens(seen, request.prompt_end(), answer->ids());
  generate(model, {.observations = &seen}, as_dense(request));
  for (const GeneratedToken& token : answer->tokens) {
    const std::vector<float>& logits = seen.logits.at(token.position - 1);
    EXPECT_NEAR(logits.at(token.sampled.chosen.token),
                std::ranges::max(std::span(logits).first(kTinyEndToken + 1)), kAfterBf16);
  }
}

}  // namespace
}  // namespace sfi::test
