#include "coordinator/api/answers/answer.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "common/log.h"
#include "common/random.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/grammars/grammar_drafter.h"
#include "coordinator/http/api_error.h"

namespace sfi {

class Answer::ChoiceListener : public Listener {
 public:
  ChoiceListener(std::shared_ptr<Answer> answer, int64_t index)
      : answer_(std::move(answer)),
        index_(index),
        choice_(answer_->request_.reply, answer_->tokenizer_,
                answer_->request_.settings.sampling.logprobs),
        owes_echo_(answer_->request_.reply.echo) {}

  void on_progress(const Progress& progress) override {
    answer_->progress_[index_] = progress;
    answer_->sink_->on_progress(*answer_);
  }

  void on_prompt_scores(std::span<const Sampled> scores) override { echo(scores); }

  void on_observation(const Observation& shares) override { answer_->details_.add(shares); }

  bool on_token(const GeneratedToken& token) override {
    echo({});
    ++answer_->num_generated_;
    answer_->progress_[index_].prefilled_tokens = prompt_tokens_;
    if (index_ == 0) answer_->details_.add(token);
    return answer_->deliver(index_, choice_.push(token)) && !choice_.is_stopped();
  }

  void on_end(const Outcome& outcome) override {
    if (outcome.ending == Ending::stop || outcome.ending == Ending::length) {
      try {
        echo({});
        answer_->progress_[index_] = {prompt_tokens_, 0.0};
        answer_->deliver(index_, choice_.finish(outcome.ending));
      } catch (const std::bad_alloc&) {
        answer_->end_choice({.ending = Ending::failed, .error = kOutOfMemory});
        return;
      }
    }
    // Usage counts each prompt once, and later choices share the first one's pages.
    if (index_ % answer_->request_.n == 0) answer_->outcome_.cached_tokens += outcome.cached_tokens;
    answer_->end_choice(outcome);
  }

 private:
  const std::vector<Token>& prompt() const {
    return answer_->request_.prompts[index_ / answer_->request_.n];
  }

  void echo(std::span<const Sampled> scores) {
    if (std::exchange(owes_echo_, false)) answer_->deliver(index_, choice_.echo(prompt(), scores));
  }

  const std::shared_ptr<Answer> answer_;
  const int64_t index_;
  const int64_t prompt_tokens_ = std::ssize(prompt());
  Choice choice_;
  bool owes_echo_;
};

Answer::Answer(const Tokenizer& tokenizer, Request request, std::shared_ptr<AnswerSink> sink)
    : request_(std::move(request)),
      tokenizer_(tokenizer),
      prompt_tokens_(request_.prompt_tokens()),
      id_(request_.reply.id.empty() ? new_id(request_.reply.dialect->facts.id_prefix)
                                    : request_.reply.id),
      created_at_(request_.reply.id.empty() ? std::time(nullptr) : request_.reply.created_at),
      sink_(std::move(sink)),
      choices_(request_.reply.stream && !request_.reply.is_stored ? 0 : request_.num_choices()),
      progress_(request_.num_choices()),
      details_(request_) {}

void Answer::check(const Engine& engine, const Request& request) try {
  for (const std::vector<Token>& prompt : request.prompts) {
    engine.check_fits(request.settings.options, std::ssize(prompt));
    if (request.retention == CacheRetention::in_memory)
      engine.check_fits_memory(request.settings.options, std::ssize(prompt));
  }
  engine.check_fits_queue(request.num_choices(), request.n * request.prompt_tokens());
} catch (const InputError& error) {
  if (error.field() != "prompt") throw;
  throw InputError(error.what(), request.reply.dialect->facts.prompt_field, error.code());
}

std::vector<SequenceId> Answer::start(Engine& engine, const Tokenizer& tokenizer, Request request,
                                      std::shared_ptr<AnswerSink> sink) {
  check(engine, request);
  expect(request.grammar || !request.reply.output.has_grammar(), "a request with its grammar");
  const auto answer = std::make_shared<Answer>(tokenizer, std::move(request), std::move(sink));
  std::vector<Submission> submissions;
  for (size_t prompt = 0; prompt < answer->request_.prompts.size(); ++prompt)
    answer->add_choices(prompt, answer, submissions);
  submissions.front().request.settings.support_bins = answer->details_.bins();
  return engine.submit(std::move(submissions));
}

// Each prompt's first choice keeps the request's seed, so its output does not depend on `n`.
void Answer::add_choices(size_t prompt_index, const std::shared_ptr<Answer>& self,
                         std::vector<Submission>& submissions) {
  std::vector<Token>& prompt = request_.prompts[prompt_index];
  SequenceRequest first{.settings = request_.settings};
  LogitEdits edits(first.settings.penalties);
  edits.note_prompt(prompt);
  for (const auto& [token, bias] : request_.biases) edits.add_bias(token, bias);
  first.edits = std::make_shared<std::vector<LogitEdit>>(edits.edits());
  first.scores_prompt = request_.reply.echo && first.settings.sampling.logprobs;
  first.party = request_.party;
  first.grammar = request_.grammar;
  if (first.grammar) {
    first.make_drafter = [shared = first.grammar, &tokenizer = tokenizer_] {
      return std::make_unique<GrammarDrafter>(shared->grammar, tokenizer);
    };
  }
  first.stays_in_memory = request_.retention == CacheRetention::in_memory;
  if (request_.retention == CacheRetention::one_day)
    first.retention = std::chrono::nanoseconds(std::chrono::hours(24)).count();
  if (!first.scores_prompt)
    first.names =
        PageNames::of(prompt, request_.cache_salt, first.party.tenant, first.stays_in_memory);
  for (int64_t copy = 0; copy < request_.n; ++copy) {
    Submission made{.request = first,
                    .listener = std::make_shared<ChoiceListener>(self, std::ssize(submissions))};
    Sampling& sampling = made.request.settings.sampling;
    if (copy > 0) sampling.seed = random_bits(sampling.seed, copy);
    if (copy + 1 < request_.n || request_.reply.echo) {
      made.request.prompt = prompt;
    } else {
      made.request.prompt.swap(prompt);
    }
    submissions.push_back(std::move(made));
  }
}

bool Answer::deliver(int64_t index, const Delta& delta) {
  if (!choices_.empty()) choices_[index].append(delta);
  const bool is_empty = !delta.has_text() && delta.scores.empty() && delta.finish_reason == nullptr;
  return is_empty || sink_->on_delta(*this, index, delta);
}

void Answer::end_choice(const Outcome& outcome) {
  outcome_.ending = std::max(outcome_.ending, outcome.ending);
  if (!outcome.error.empty()) outcome_.error = outcome.error;
  outcome_.num_generated += outcome.num_generated;
  outcome_.slow_steps += outcome.slow_steps;
  outcome_.fast_steps += outcome.fast_steps;
  outcome_.approximated_tokens += outcome.approximated_tokens;
  outcome_.recall = num_ended_ == 0 ? outcome.recall : std::min(outcome_.recall, outcome.recall);
  outcome_.sparse_tokens += outcome.sparse_tokens;
  outcome_.blocks += outcome.blocks;
  outcome_.drafted += outcome.drafted;
  outcome_.copied_tokens += outcome.copied_tokens;
  outcome_.traffic += outcome.traffic;
  if (!outcome.answer_pages.names.empty()) outcome_.answer_pages.use = outcome.answer_pages.use;
  std::ranges::copy(outcome.answer_pages.names, std::back_inserter(outcome_.answer_pages.names));
  outcome_.prefill_seconds = std::max(outcome_.prefill_seconds, outcome.prefill_seconds);
  outcome_.decode_seconds = std::max(outcome_.decode_seconds, outcome.decode_seconds);
  if (++num_ended_ == std::ssize(progress_)) std::exchange(sink_, nullptr)->on_end(*this);
}

AnswerProgress Answer::progress() const {
  AnswerProgress all{prompt_tokens_, 0, num_generated_, 0.0};
  for (const Progress& choice : progress_) {
    all.prefilled_tokens += choice.prefilled_tokens;
    if (!choice.seconds_left) all.seconds_left.reset();
    if (all.seconds_left) all.seconds_left = std::max(*all.seconds_left, *choice.seconds_left);
  }
  all.prefilled_tokens /= request_.n;
  return all;
}

Json Answer::usage() const {
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", outcome_.num_generated},
          {"total_tokens", prompt_tokens_ + outcome_.num_generated},
          {"prompt_tokens_details", {{"cached_tokens", outcome_.cached_tokens}}}};
}

Json Answer::steps() const {
  Json steps = {{"mode", mode_name(request_.settings.options.mode)},
                {"slow_steps", outcome_.slow_steps},
                {"fast_steps", outcome_.fast_steps},
                {"approximated_tokens", outcome_.approximated_tokens},
                {"ring_bytes", outcome_.traffic.ring_bytes},
                {"gather_bytes", outcome_.traffic.gather_bytes},
                {"prefill_seconds", outcome_.prefill_seconds},
                {"decode_seconds", outcome_.decode_seconds}};
  if (request_.settings.options.sparse_prefill) {
    const BlockCounts& blocks = outcome_.blocks;
    steps["sparse_prefill"] = {{"tokens", outcome_.sparse_tokens / request_.n},
                               {"share_read", blocks.num_seen > 0 ? Json(blocks.share()) : Json()}};
  }
  if (request_.settings.options.mode == Mode::sfi) steps["recall"] = outcome_.recall;
  if (request_.settings.options.mode == Mode::exact) {
    steps["drafted"] = outcome_.drafted;
    steps["accepted"] = outcome_.fast_steps;
    steps["copied_tokens"] = outcome_.copied_tokens;
  }
  details_.describe(steps);
  return steps;
}

std::string Answer::result() const { return request_.reply.dialect->whole(*this); }

void Answer::log(const std::string& name) const {
  log_info(
      "{}: {} prompt tokens ({} cached) in {:.2f} s, {} generated in {:.2f} s ({} slow steps), {}",
      name, prompt_tokens_, outcome_.cached_tokens, outcome_.prefill_seconds,
      outcome_.num_generated, outcome_.decode_seconds, outcome_.slow_steps,
      name_of(outcome_.ending));
}

}  // namespace sfi
