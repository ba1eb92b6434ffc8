#include "measure/eval/fidelity.h"

#include <cmath>

#include "common/log.h"
#include "measure/instruments.h"
#include "measure/text/document.h"
#include "worker/working_set.h"

namespace sfi {
namespace {

// A prompt ends just past a page, so that all variants share its pages, and a passage fills the
// rest of that page.
constexpr int64_t kPromptOverhang = kUsualPromptRows;
constexpr int64_t kPassageTokens = kPageTokens - kPromptOverhang;
constexpr int64_t kPassagesAtOnce = 6;  // each keeps dense's logits

int64_t count_passages(const EvalSettings& settings) {
  return std::max<int64_t>(ceil_div(settings.num_tokens, kPassageTokens), 2);
}

size_t age_group(int32_t age) { return std::ranges::lower_bound(kAges, age) - kAges.begin(); }

std::vector<float> log_softmax(std::span<const float> logits) {
  const float highest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - highest);
  std::vector<float> logprobs(logits.begin(), logits.end());
  for (float& value : logprobs) value -= highest + static_cast<float>(std::log(sum));
  return logprobs;
}

struct Passage {
  SequenceRequest request;
  std::vector<std::vector<float>> dense;  // log-probabilities, by token
};

// The dense one must have ended before the others start. If the passage has no tokens yet, the
// dense one answers freely, and its answer becomes the passage.
class Comparison : public WaitingListener {
 public:
  Comparison(Passage& passage, bool is_dense) : passage_(passage), is_dense_(is_dense) {}

  void on_observation(const Observation& observation) override {
    const size_t index = observation.position - passage_.request.prompt_end();
    const std::vector<float> own = log_softmax(observation.values);
    if (is_dense_) passage_.dense.at(index) = own;
    const std::vector<float>& dense = passage_.dense.at(index);
    const std::vector<Token>& forced = passage_.request.forced;
    Distance& distance = distances_.at(index) = {
        .num_tokens = 1, .surprise = forced.empty() ? -std::ranges::max(own) : -own[forced[index]]};
    for (size_t token = 0; token < own.size(); ++token)
      distance.kl += std::exp(dense[token]) * (dense[token] - own[token]);
    distance.num_agreeing = int{std::ranges::max_element(own) - own.begin() ==
                                std::ranges::max_element(dense) - dense.begin()};
  }

  bool on_token(const GeneratedToken& token) override {
    ages_.push_back(token.slow ? 0 : ages_.back() + 1);
    tokens_.push_back(token.sampled.chosen.token);
    return true;
  }

  void add_to(Fidelity& fidelity) {
    wait();
    passage_.request.forced = tokens_;
    passage_.request.settings = {.max_tokens = static_cast<int32_t>(tokens_.size()),
                                 .ignore_eos = true};
    Distance& whole = fidelity.passages.emplace_back();
    for (size_t i = 0; i < ages_.size(); ++i) {
      whole += distances_[i];
      fidelity.by_age[age_group(ages_[i])] += distances_[i];
    }
  }

 private:
  Passage& passage_;
  bool is_dense_;
  std::vector<Distance> distances_{kPassageTokens};
  std::vector<int32_t> ages_;
  std::vector<Token> tokens_;
};

// It refreshes after each span of drafts, so it says nothing of options with a longer gap.
class MassListener : public WaitingListener {
 public:
  explicit MassListener(const SfiOptions& options)
      : applies_(options.max_drafts() + 1 == options.max_gap) {}

  void on_observation(const Observation& observation) override {
    if (applies_) spans_[observation.position] = observation.values;
  }
  bool on_token(const GeneratedToken& /*token*/) override { return true; }

  void add_to(Fidelity& fidelity) {
    wait();
    for (const auto& [position, shares] : spans_) {
      for (int32_t i = 0; i < std::ssize(shares); ++i) {
        Mean& mean = fidelity.kept_mass[age_group(i + 1)];
        mean = {mean.sum + shares[i], mean.count + 1};
      }
    }
  }

 private:
  bool applies_;
  std::map<int32_t, std::vector<float>> spans_;
};

Passage passage_at(std::span<const Token> document, int64_t page) {
  const auto prompt = document.first(page * kPageTokens + kPromptOverhang);
  const auto forced = document.subspan(prompt.size(), kPassageTokens);
  return {{.prompt = {prompt.begin(), prompt.end()},
           .settings = {.max_tokens = kPassageTokens, .ignore_eos = true},
           .forced = {forced.begin(), forced.end()},
           .plugin = {.observer = kObserveLogits}},
          std::vector<std::vector<float>>(kPassageTokens)};
}

// Those of `variants` run together.
template <typename Listening>
void run_passages(
    const EvalParts& parts, Engine& engine, std::span<Passage> passages, const Range& variants,
    std::vector<Fidelity>& results,
    const std::function<std::shared_ptr<Listening>(Passage&, SequenceRequest&)>& listen) {
  std::vector<std::pair<std::shared_ptr<Listening>, int64_t>> listeners;
  std::vector<Submission> submissions;
  for (int64_t variant = variants.first; variant < variants.end(); ++variant) {
    for (Passage& passage : passages) {
      SequenceRequest request = passage.request;
      give_options(request, parts.variants[variant].options);
      listeners.emplace_back(listen(passage, request), variant);
      submissions.push_back({std::move(request), listeners.back().first});
    }
  }
  engine.submit(std::move(submissions));
  for (const auto& [listener, variant] : listeners) listener->wait_until_ended();
  for (const auto& [listener, variant] : listeners) listener->add_to(results[variant]);
}

void compare_passages(const EvalParts& parts, std::span<Passage> passages, bool measures_mass,
                      std::vector<Fidelity>& results) {
  const auto compare = [&](Engine& engine, const Range& variants) {
    run_passages<Comparison>(parts, engine, passages, variants, results,
                             [&](Passage& passage, SequenceRequest&) {
                               return std::make_shared<Comparison>(passage, variants.first == 0);
                             });
  };
  parts.with_reference([&](Engine& engine) { compare(engine, {0, 1}); });
  parts.with_tested([&](Engine& engine) {
    const int64_t end = std::ssize(parts.variants);
    compare(engine, {1, end - 1});
    if (!measures_mass) return;
    const int64_t first = parts.variants[1].options.mode == Mode::dense ? 2 : 1;
    // Exact mode, told that its drafts are right, has both the dense queries and the support.
    run_passages<MassListener>(parts, engine, passages.first(1), {first, end - first}, results,
                               [](Passage&, SequenceRequest& request) {
                                 request.settings.options.mode = Mode::exact;
                                 request.settings.options.has_own_budget = true;
                                 request.plugin.observer = kObserveSupport;
                                 request.make_drafter =
                                     scripted_drafts({.count = INT32_MAX, .is_always_right = true});
                                 return std::make_shared<MassListener>(request.settings.options);
                               });
  });
}

// One request of each kind. Another `member` gets other ones.
std::vector<Passage> questions_about(const BenchDocument& document, int64_t member) {
  std::vector<Passage> passages;
  for (const TextTask task : kTextTasks) {
    const std::vector<Token> prompt = document.requests(task, member).front().prompt;
    passages.push_back({{.prompt = prompt,
                         .settings = {.max_tokens = kPassageTokens},
                         .plugin = {.observer = kObserveLogits}},
                        std::vector<std::vector<float>>(kPassageTokens)});
  }
  return passages;
}

}  // namespace

void check_fidelity(const EvalParts& parts) {
  const EvalSettings& settings = parts.settings;
  if (settings.num_tokens == 0) return;
  const int64_t scored = ceil_div(count_passages(settings), settings.num_documents) * kPageTokens;
  if (scored > settings.context / 2) {
    refuse(
        "{} tokens would take over half of each of {} document(s): raise --documents or --context, "
        "or lower --tokens",
        settings.num_tokens, settings.num_documents);
  }
  const int64_t needed = settings.context + 2 * scored * settings.num_documents;
  if (settings.num_documents > 1 && std::ssize(parts.text) < needed) {
    refuse(
        "the text has {} tokens, and passages that do not overlap need {}: give a longer --file, "
        "or lower --tokens",
        parts.text.size(), needed);
  }
}

std::vector<Fidelity> measure_fidelity(const EvalParts& parts) {
  const EvalSettings& settings = parts.settings;
  if (settings.num_tokens == 0) return {};
  const int64_t num_pages = settings.context / kPageTokens;
  const int64_t num_passages = count_passages(settings);
  std::vector<Fidelity> results(parts.variants.size());
  for (int64_t document = 0; document < std::min(settings.num_documents, num_passages);
       ++document) {
    log_info("fidelity: document {} of {}", document + 1, settings.num_documents);
    const int64_t count = ceil_div(num_passages - document, settings.num_documents);
    for (int64_t first = 0; first < count; first += kPassagesAtOnce) {
      std::vector<Passage> passages;
      for (int64_t i = first; i < std::min(first + kPassagesAtOnce, count); ++i)
        passages.push_back(
            passage_at(parts.stretch(document, settings.context), num_pages - 1 - i));
      compare_passages(parts, passages, true, results);
    }
  }
  return results;
}

std::vector<Fidelity> measure_answers(const EvalParts& parts) {
  constexpr int64_t kRequestTokens = 512;  // for a question and its answer
  constexpr int64_t kMostRounds = 5;       // after which some questions would come again
  const EvalSettings& settings = parts.settings;
  const int64_t wanted = settings.answer_tokens();
  if (wanted == 0) return {};
  std::vector<Fidelity> results(parts.variants.size());
  const auto num_compared = [&] {
    int64_t count = 0;
    for (const Distance& passage : results[0].passages) count += passage.num_tokens;
    return count;
  };
  for (int64_t index = 0, member = 0; index < settings.num_documents; ++index) {
    log_info("answers: document {} of {}", index + 1, settings.num_documents);
    const BenchDocument document(
        parts.model, parts.model.tokenizer().decode(parts.stretch(index, settings.context)),
        settings.context - kRequestTokens);
    for (int64_t round = 0;
         round < kMostRounds && num_compared() * settings.num_documents < wanted * (index + 1);
         ++round) {
      std::vector<Passage> passages = questions_about(document, member++);
      compare_passages(parts, passages, false, results);
    }
  }
  return results;
}

}  // namespace sfi
