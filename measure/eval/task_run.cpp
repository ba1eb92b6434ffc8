#include "measure/eval/task_run.h"

#include <fmt/ranges.h>

#include "common/log.h"
#include "coordinator/api/dialects/chat_prompt.h"

namespace sfi {
namespace {

constexpr int64_t kLeadInTokens = 40;    // that an answer may spend before what is expected
constexpr int64_t kSharedOverhang = 24;  // of the document, past its last full page

struct Asked {
  const TaskQuestion* question;
  SequenceRequest request;
  size_t quarter;
};

class Reply : public WaitingListener {
 public:
  Reply(const TaskQuestion& question, const Tokenizer& tokenizer)
      : question_(question), tokenizer_(tokenizer) {}

  bool on_token(const GeneratedToken& token) override {
    text_ += tokenizer_.bytes(token.sampled.chosen.token);
    is_right = question_.is_answered_by(text_);
    return !is_right;
  }

  bool is_right = false;

 private:
  const TaskQuestion& question_;
  const Tokenizer& tokenizer_;
  std::string text_;
};

std::vector<Token> chat_prompt_for(const ServedModel& model, const std::string& document,
                                   const std::string& question) {
  return single_turn_prompt(model, document + "\n\n" + question);
}

// It leaves a page for the question and its answer, and ends just past another, so that the
// questions share nearly all of their prompts.
std::string fit_document(const EvalParts& parts, int64_t index,
                         const std::vector<TaskQuestion>& questions, uint64_t seed) {
  const Tokenizer& tokenizer = parts.model.tokenizer();
  const int64_t wanted = (parts.settings.context / kPageTokens - 1) * kPageTokens + kSharedOverhang;
  const std::span<const Token> stretch = parts.stretch(index, parts.settings.context);
  const auto document_of = [&](int64_t length) {
    return hide_facts(tokenizer.decode(stretch.first(length)), questions, seed);
  };
  int64_t length = kPageTokens;
  for (int tries = 0; tries < 2; ++tries) {
    const std::string document = document_of(length);
    const std::vector<Token> one = chat_prompt_for(parts.model, document, "A");
    const std::vector<Token> other = chat_prompt_for(parts.model, document, "B");
    length = std::min(length + wanted - (std::ranges::mismatch(one, other).in1 - one.begin()),
                      std::ssize(stretch));
    if (length < wanted / 2)
      refuse(
          "the tasks' facts would fill over half of the context: raise --context, or lower "
          "--questions");
  }
  return document_of(length);
}

SequenceRequest request_about(const EvalParts& parts, const std::string& document,
                              const TaskQuestion& question) {
  const std::string expected = fmt::format("{}", fmt::join(question.expected, ", "));
  const int64_t length = std::ssize(parts.model.tokenizer().encode(expected));
  return {.prompt = chat_prompt_for(parts.model, document, question.question),
          .settings = {.max_tokens = static_cast<int32_t>(length * 5 / 4 + kLeadInTokens)}};
}

// Returns which were answered rightly.
std::vector<bool> ask(const EvalParts& parts, Engine& engine, const SfiOptions& options,
                      const std::vector<Asked>& all, TaskScores& scores) {
  std::vector<std::shared_ptr<Reply>> replies;
  std::vector<Submission> submissions;
  for (const Asked& asked : all) {
    replies.push_back(std::make_shared<Reply>(*asked.question, parts.model.tokenizer()));
    submissions.push_back({asked.request, replies.back()});
    give_options(submissions.back().request, options);
  }
  if (!all.empty()) engine.submit(std::move(submissions));
  for (const auto& reply : replies) reply->wait_until_ended();
  std::vector<bool> is_right;
  for (const auto& reply : replies) {
    const Outcome outcome = reply->wait();
    const Asked& asked = all[is_right.size()];
    for (TaskScore* score :
         {&scores.by_task.at(asked.question->task), &scores.by_quarter.at(asked.quarter)}) {
      ++score->num_asked;
      score->num_right += int{reply->is_right};
    }
    scores.num_tokens += outcome.num_generated;
    scores.num_slow_steps += outcome.slow_steps;
    is_right.push_back(reply->is_right);
  }
  return is_right;
}

void ask_about(const EvalParts& parts, const std::string& document,
               const std::vector<TaskQuestion>& questions, std::vector<TaskScores>& scores) {
  std::vector<Asked> all;
  all.reserve(questions.size());
  for (const TaskQuestion& question : questions) {
    all.push_back({&question, request_about(parts, document, question),
                   document.find(question.facts.front()) * 4 / document.size()});
  }
  std::vector<bool> is_right;
  parts.with_reference([&](Engine& engine) {
    is_right = ask(parts, engine, parts.variants[0].options, all, scores[0]);
  });
  std::vector<Asked> right;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!is_right[i]) continue;
    // An answer that only just fitted would otherwise be lost to a longer lead-in.
    right.emplace_back(std::move(all[i])).request.settings.max_tokens += kLeadInTokens;
  }
  parts.with_tested([&](Engine& engine) {
    for (size_t variant = 1; variant < scores.size(); ++variant)
      ask(parts, engine, parts.variants[variant].options, right, scores[variant]);
  });
}

}  // namespace

std::vector<TaskScores> run_tasks(const EvalParts& parts) {
  const EvalSettings& settings = parts.settings;
  if (settings.num_questions == 0) return {};
  std::vector<TaskScores> scores(parts.variants.size());
  for (int64_t index = 0; index < settings.num_documents; ++index) {
    log_info("tasks: document {} of {}", index + 1, settings.num_documents);
    const uint64_t seed = settings.seed * 1000 + index;
    const std::string source = parts.model.tokenizer().decode(
        parts.stretch((index + 1) % settings.num_documents, settings.context));
    const std::vector<TaskQuestion> questions =
        make_questions(settings.num_questions, source, seed);
    ask_about(parts, fit_document(parts, index, questions, seed), questions, scores);
  }
  return scores;
}

}  // namespace sfi
