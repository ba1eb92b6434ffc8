#include <atomic>

#include "tests/support/answers.h"

namespace sfi::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Engine, SixteenMixedRequestsAtOnceGiveWhatTheyGiveAlone) {
  std::vector<SequenceRequest> requests;
  for (int i = 0; i < 16; ++i) {
    requests.push_back(tiny_request(i % 3 == 0 ? Mode::dense : Mode::sfi, 1 + 47 * i, 24 - i, i));
    SequenceSettings& settings = requests.back().settings;
    settings.sampling = {.temperature = static_cast<float>(i % 2), .seed = 5, .logprobs = true};
    settings.options.prompt_rows = 1 + i;
    if (i % 4 == 1) settings.penalties = {0.5F, 0.5F, 1.5F};
    requests.back().scores_prompt = i % 5 == 2;
  }
  for (const int num_ranks : {1, 3}) {
    // The pools are too small for all at once.
    with_engine(tiny_model(), {.num_ranks = num_ranks, .pool_pages = 30 / num_ranks},
                [&](Engine& engine) {
                  const auto together = generate_all(engine, requests);
                  for (size_t i = 0; i < requests.size(); ++i) {
                    SCOPED_TRACE(i);
                    expect_same_answer(*together[i], *generate_all(engine, {requests[i]})[0]);
                  }
                });
  }
}

// Six questions on one document; two of them share a further page.
std::vector<SequenceRequest> questions(Mode mode, int64_t document_tokens, bool shares) {
  std::vector<SequenceRequest> requests;
  for (int i = 0; i < 6; ++i) {
    SequenceRequest& request =
        requests.emplace_back(tiny_request(mode, document_tokens + (i < 2 ? 300 : 0), 20));
    request.prompt.insert(request.prompt.end(), 3 + i, i);
    if (shares) request.names = PageNames::of(request.prompt, "");
  }
  return requests;
}

TEST(Engine, QuestionsThatShareADocumentGiveWhatTheyGiveAlone) {
  for (const int num_ranks : {1, 3}) {
    for (const Mode mode : {Mode::dense, Mode::sfi}) {
      with_engine(tiny_model(), {.num_ranks = num_ranks}, [&](Engine& engine) {
        const auto together = generate_all(engine, questions(mode, 600, true));
        for (size_t i = 0; const SequenceRequest& request : questions(mode, 600, false)) {
          expect_same_answer(*together[i++], *generate_all(engine, {request})[0]);
        }
      });
    }
  }
}

TEST(Engine, OnePassOverADocumentServesAllItsQuestions) {
  constexpr int64_t kDocumentPages = 10, kTinyLayers = 2, kSteps = 20;
  std::vector<SequenceRequest> requests =
      questions(Mode::dense, kDocumentPages * kPageTokens, true);
  requests.erase(requests.begin(), requests.begin() + 2);
  Observations seen;
  with_engine(tiny_model(), {.num_ranks = 2, .observations = &seen}, [&](Engine& engine) {
    generate_all(engine, {requests[0]});
    seen.pages_read = 0;
    generate_all(engine, requests);
  });
  const int64_t own_chunks = 4 * (kDocumentPages + 1);
  EXPECT_EQ(seen.pages_read, kTinyLayers * (own_chunks + kSteps * (kDocumentPages + 4)));
}

TEST(Engine, SequencesThatOutgrowThePoolsAreRecomputedAndGiveTheSame) {
  std::vector<SequenceRequest> requests;
  for (int i = 0; i < 3; ++i) {
    requests.push_back(tiny_request(Mode::sfi, 200, 330, i));
    requests.back().settings.sampling.temperature = 1;
    requests.back().settings.penalties.frequency = 0.3F;
    requests.back().settings.options.budget = 0;  // so that rounding cannot change a support
  }
  for (const auto& [num_ranks, pool_pages] : {std::pair{1, 6}, {3, 2}}) {
    ClusterSettings settings{.num_ranks = num_ranks, .pool_pages = pool_pages};
    settings.engine.scheduler.allowance = 10;
    with_engine(tiny_model(), settings, [&](Engine& engine) {
      const auto together = generate_all(engine, requests);
      for (size_t i = 0; i < requests.size(); ++i)
        expect_same_answer(*together[i], *generate_all(engine, {requests[i]})[0]);
      EXPECT_GT(engine.status().num_evictions, 0);
    });
  }
}

TEST(Engine, PenaltiesFollowTheirFormulas) {
  SequenceRequest request = tiny_request(Mode::sfi, 100, 200);
  const Penalties penalties{0.3F, 0.2F, 1.3F};
  request.settings.penalties = penalties;
  LogitEdits edits(penalties);
  edits.note_prompt(request.prompt);
  edits.add_bias(7, 5);
  request.edits = std::make_shared<std::vector<LogitEdit>>(edits.edits());
  Observations seen;
  const std::vector<Token> ids =
      generate(tiny_model(), {.num_ranks = 2, .observations = &seen}, request)->ids();
  for (int32_t step = 0; step < std::ssize(ids); ++step) {
    std::vector<float> logits = seen.logits.at(99 + step);
    for (Token token = 0; token < std::ssize(logits); ++token) {
      const auto count = static_cast<float>(std::count(ids.begin(), ids.begin() + step, token));
      float& logit = logits[token];
      if (count > 0 || std::ranges::count(request.prompt, token) > 0)
        logit *= logit > 0 ? 1 / 1.3F : 1.3F;
      logit += (token == 7 ? 5.0F : 0.0F) - (count > 0 ? 0.3F : 0.0F) - 0.2F * count;
    }
    ASSERT_EQ(std::ranges::max_element(logits) - logits.begin(), ids[step]) << step;
  }
}

TEST(Engine, AnEndTokenFromEitherConfigStops) {
  const TinyCheckpoint tiny(Json{{"eos_token_id", 7}});
  tiny.folder.write("generation_config.json", R"({"eos_token_id": [8, 9]})");
  const Checkpoint checkpoint = tiny.load();
  for (const Token end : {7, 8, 9}) {
    for (const bool ignore_eos : {false, true}) {
      SequenceRequest request = tiny_request(Mode::sfi, 3, 4);
      request.settings.ignore_eos = ignore_eos;
      Observations seen;
      force_tokens(seen, 3, {'a', end, 'b', 'c'});
      const Outcome outcome = generate(checkpoint, {.observations = &seen}, request)->outcome;
      EXPECT_EQ(outcome.num_generated, ignore_eos ? 4 : 2);
      EXPECT_EQ(outcome.ending, ignore_eos ? Ending::length : Ending::stop);
    }
  }
}

TEST(Engine, OutputRowsPastTheTokenizerAreComputedButNeverSampled) {
  const Checkpoint checkpoint = TinyCheckpoint(Json{{"vocab_size", 2000}}).load();
  for (const float temperature : {0.0F, 5.0F}) {
    SequenceRequest request = tiny_request(Mode::sfi, 3, 40);
    request.settings.sampling.temperature = temperature;
    Observations seen;
    EXPECT_THAT(generate(checkpoint, {.observations = &seen}, request)->ids(),
                testing::Each(testing::Le(kTinyEndToken)));
    EXPECT_TRUE(std::isfinite(seen.logits.at(2).at(1999)));
  }
}

TEST(Engine, MaxTokensIsCutToTheRoomThatIsLeft) {
  const Checkpoint short_context = TinyCheckpoint(Json{{"max_position_embeddings", 40}}).load();
  EXPECT_EQ(generate(short_context, {}, tiny_request(Mode::sfi, 30, 1000))->outcome.num_generated,
            10);
  EXPECT_EQ(generate(tiny_model(), {.pool_pages = 2}, tiny_request(Mode::sfi, 250, 1000))
                ->outcome.num_generated,
            6);
  EXPECT_EQ(generate(tiny_model(), {}, tiny_request(Mode::sfi, 5, 0))->outcome.ending,
            Ending::length);
}

TEST(Engine, WhatCanNeverRunIsRefusedAndTheEngineGoesOn) {
  with_engine(tiny_model(), {.num_ranks = 2, .pool_pages = 2, .engine = {.max_queued_requests = 2}},
              [](Engine& engine) {
                const auto refusal_of = [&](const std::vector<SequenceRequest>& requests) {
                  return refusal([&] { generate_all(engine, requests); });
                };
                const SequenceRequest fine = tiny_request(Mode::sfi, 511, 1);
                EXPECT_THAT(refusal_of({tiny_request(Mode::sfi, 0, 1)}), HasSubstr("empty"));
                EXPECT_THAT(refusal_of({tiny_request(Mode::sfi, 512, 1)}),
                            AllOf(HasSubstr("needs 576.0 KiB"), HasSubstr("--kv-device")));
                EXPECT_THAT(refusal_of({fine, fine, fine}), HasSubstr("--max-queued-requests"));
                EXPECT_EQ(generate_all(engine, {fine, fine})[1]->outcome.num_generated, 1);
              });
}

TEST(Engine, TokensPastAStopAreDropped) {
  with_engine(tiny_model(), {.num_ranks = 2}, [](Engine& engine) {
    const auto recorder = std::make_shared<Recorder>();
    recorder->on_each = [&](const GeneratedToken&) { return recorder->tokens.size() < 2; };
    engine.submit({{tiny_request(Mode::sfi, 5, 100), recorder}});
    EXPECT_EQ(recorder->wait().ending, Ending::stop);
    EXPECT_EQ(recorder->tokens.size(), 2);
  });
}

TEST(Engine, ACancelledSequenceGivesItsPagesToTheNext) {
  with_engine(tiny_model(), {.num_ranks = 2, .pool_pages = 50}, [](Engine& engine) {
    const auto hog = std::make_shared<Recorder>();
    engine.cancel(engine.submit({{tiny_request(Mode::dense, 25'000, 100), hog}}));
    EXPECT_EQ(generate_all(engine, {tiny_request(Mode::sfi, 5, 3)})[0]->tokens.size(), 3);
    EXPECT_EQ(hog->wait().ending, Ending::cancelled);
  });
}

class BrokenTransport : public TensorTransport {
 public:
  void pass(Neighbours /*ranks*/, ConstDeviceBytes /*to_next*/,
            DeviceBytes /*from_previous*/) override {
    throw std::runtime_error("the card is on fire");
  }
  void exchange(std::span<const Transfer> /*sends*/,
                std::span<const Transfer> /*receives*/) override {
    pass({}, {}, {});
  }
};

TEST(Engine, AFaultOnOneRankFailsTheRequestAndEndsEveryRank) {
  std::atomic<int> made = 0;
  const ClusterSettings settings{
      .num_ranks = 3, .wrap_transport = [&](std::unique_ptr<TensorTransport> inner) {
        return ++made == 2 ? std::make_unique<BrokenTransport>() : std::move(inner);
      }};
  std::string told;
  const auto client = [&](Engine& engine) {
    try {
      generate_all(engine, {tiny_request(Mode::sfi, 5, 3)});
    } catch (const PeerError& error) {
      told = error.what();
    }
  };
  EXPECT_THROW(with_engine(tiny_model(), settings, client), PeerError);
  EXPECT_THAT(told, HasSubstr("failed: the card is on fire"));
}

}  // namespace
}  // namespace sfi::test
