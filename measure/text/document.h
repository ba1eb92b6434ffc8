// The document of `sfi bench --file`, and the fixed requests about it.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/api/served_model.h"

namespace sfi {

enum class TextTask : uint8_t { quote, edit, facts, summary, story };

inline constexpr std::array kTextTasks{TextTask::quote, TextTask::edit, TextTask::facts,
                                       TextTask::summary, TextTask::story};
inline constexpr std::array kTextTaskNames{"quote", "edit", "facts", "summary", "story"};

inline const char* name_of(TextTask task) { return kTextTaskNames.at(static_cast<size_t>(task)); }

struct TextRequest {
  // Small models often ignore an instruction, so the prompt ends with the answer's first words.
  std::vector<Token> prompt;
  // Whether the generated text does what was asked, as far as the limit on tokens let it.
  std::function<bool(std::string_view answer, bool was_cut)> is_done_by;
};

// The start of a user's text, with three facts put in at 10%, 50% and 90%, and a function at 30%.
class BenchDocument {
 public:
  // It has `context` tokens with the chat template's opening, or fewer if the text ends first.
  // `model` must outlive it.
  BenchDocument(const ServedModel& model, std::string_view text, int64_t context);

  // Every request's prompt starts with these.
  const std::vector<Token>& tokens() const { return tokens_; }

  // A task's requests run one after another. Each `member` of a batch gets other ones, so that the
  // batch does not decode the same tokens in step.
  std::vector<TextRequest> requests(TextTask task, int64_t member) const;

 private:
  std::vector<Token> encode(std::string_view text) const;
  std::vector<Token> prompt(const std::string& question, const std::string& opening) const;
  TextRequest quote(int64_t member) const;
  TextRequest edit(int64_t member) const;
  TextRequest fact(int64_t index) const;

  const Tokenizer& tokenizer_;
  std::vector<Token> tokens_;
  std::vector<Token> closing_;  // what the template puts between a question and its answer
};

}  // namespace sfi
