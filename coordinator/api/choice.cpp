#include "coordinator/api/choice.h"

#include "common/utf8.h"

namespace sfi {

Delta Choice::echo(std::span<const Token> prompt, std::span<const Sampled> scores) {
  const int64_t first = std::min(options_.num_unechoed, std::ssize(prompt));
  Delta delta{.text = tokenizer_.decode(prompt.subspan(first))};
  for (int64_t i = 0; wants_scores_ && i < std::ssize(prompt); ++i) {
    delta.scores.push_back({i == 0 ? Sampled{{prompt[0]}} : scores[i - 1], text_offset_, i > 0});
    if (i >= first) text_offset_ += count_chars(tokenizer_.bytes(prompt[i]));
  }
  return delta;
}

// An end token or a control token adds nothing, unless it is a tag that the parser looks for.
std::string_view Choice::shown_bytes(const GeneratedToken& token) const {
  if (token.finish == Finish::end_token) return {};
  const Token id = token.sampled.chosen.token;
  const std::string_view bytes = tokenizer_.bytes(id);
  const OutputFormat& output = options_.output;
  if (output.tools == ToolFormat::tagged && bytes == kCallListOpening) return kCallOpening;
  const bool is_tag =
      (output.reasoning != Reasoning::none && (bytes == kThinkOpening || bytes == kThinkClosing)) ||
      (output.tools == ToolFormat::tagged && (bytes == kCallOpening || bytes == kCallClosing));
  return tokenizer_.is_special(id) && !is_tag ? std::string_view() : bytes;
}

Delta Choice::push(const GeneratedToken& token) {
  Delta delta;
  // Clients that score an echoed prompt count on one entry for each token.
  if (wants_scores_ && (token.finish != Finish::end_token || options_.echo))
    delta.scores.push_back({token.sampled, text_offset_});
  const std::string_view bytes = shown_bytes(token);
  text_offset_ += count_chars(bytes);
  parser_.push(stream_.push(bytes), delta);
  return delta;
}

Delta Choice::finish(Ending ending) {
  Delta delta;
  parser_.push(stream_.finish(), delta);
  parser_.finish(delta);
  delta.finish_reason =
      ending == Ending::stop && parser_.num_calls() > 0 ? "tool_calls" : name_of(ending);
  return delta;
}

}  // namespace sfi
