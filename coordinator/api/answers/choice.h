#pragma once

#include <memory>
#include <span>

#include "coordinator/api/answers/answer_parser.h"
#include "coordinator/api/answers/text_stream.h"
#include "coordinator/api/request.h"
#include "coordinator/engine/listener.h"

namespace sfi {

// Turns one sequence's tokens into what its client sees.
class Choice {
 public:
  // `options` and `tokenizer` must outlive the Choice.
  Choice(const ReplyOptions& options, const Tokenizer& tokenizer, bool wants_scores);

  // Returns the prompt as output. `scores` is empty unless log-probabilities were requested.
  Delta echo(std::span<const Token> prompt, std::span<const Sampled> scores);
  Delta push(const GeneratedToken& token);
  Delta finish(Ending ending);

  bool is_stopped() const { return met_stop_token_ || content_.is_stopped() || parser_->is_done(); }

 private:
  std::string_view shown_bytes(const GeneratedToken& token) const;

  const ReplyOptions& options_;
  const Tokenizer& tokenizer_;
  bool wants_scores_;
  TextStream characters_;
  TextStream content_;  // stop strings apply to the content alone, and so do scores
  std::unique_ptr<AnswerParser> parser_;
  std::vector<ScoredToken> held_scores_;  // held until the tokens are known not to be reasoning
  bool met_stop_token_ = false;
  int64_t text_offset_ = 0;
  int64_t num_reasoning_tokens_ = 0;
};

}  // namespace sfi
