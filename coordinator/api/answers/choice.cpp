#include "coordinator/api/answers/choice.h"

#include "common/utf8.h"
#include "coordinator/api/answers/channel_parser.h"
#include "coordinator/api/answers/output_parser.h"

namespace sfi {

Choice::Choice(const ReplyOptions& options, const Tokenizer& tokenizer, bool wants_scores)
    : options_(options),
      tokenizer_(tokenizer),
      wants_scores_(wants_scores),
      content_(options.stops) {
  if (options.output.reasoning == Reasoning::channels) {
    parser_ = std::make_unique<ChannelParser>(options.output);
  } else {
    parser_ = std::make_unique<OutputParser>(options.output);
  }
}

Delta Choice::echo(std::span<const Token> prompt, std::span<const Sampled> scores) {
  const int64_t first = std::min(options_.num_unechoed, std::ssize(prompt));
  Delta delta{.text = tokenizer_.decode(prompt.subspan(first))};
  for (int64_t i = 0; wants_scores_ && i < std::ssize(prompt); ++i) {
    delta.scores.push_back({i == 0 ? Sampled{{prompt[0]}} : scores[i - 1], text_offset_, i > 0});
    if (i >= first) text_offset_ += count_chars(tokenizer_.bytes(prompt[i]));
  }
  return delta;
}

// An end token or a control token adds nothing, unless it is a tag that the parser looks for or
// that a grammar has counted as text.
std::string_view Choice::shown_bytes(const GeneratedToken& token) const {
  if (token.finish == Finish::end_token) return {};
  const Token id = token.sampled.chosen.token;
  const std::string_view bytes = output_bytes(tokenizer_, id);
  const OutputFormat& output = options_.output;
  const bool is_of_thought = bytes == kThinkOpening || bytes == kThinkClosing;
  if (output.has_grammar() || output.reasoning == Reasoning::channels ||
      (is_of_thought ? output.reasoning != Reasoning::none : output.has_call_tags()))
    return bytes;
  return tokenizer_.is_special(id) ? std::string_view() : tokenizer_.bytes(id);
}

Delta Choice::push(const GeneratedToken& token) {
  Delta delta;
  const Token id = token.sampled.chosen.token;
  const bool was_thinking = parser_->is_thinking();
  // Clients that score an echoed prompt count on one entry for each token.
  if (wants_scores_ && (token.finish != Finish::end_token || options_.echo))
    held_scores_.push_back({token.sampled, text_offset_});
  met_stop_token_ = std::ranges::count(options_.stop_tokens, id) > 0;
  const std::string_view bytes = met_stop_token_ ? std::string_view() : shown_bytes(token);
  text_offset_ += count_chars(bytes);
  const std::string text = characters_.push(bytes);
  const size_t tag_size = tokenizer_.is_special(id) ? bytes.size() : 0;
  parser_->push(std::string_view(text).substr(0, text.size() - tag_size), delta);
  if (tag_size > 0) parser_->push_tag(bytes, delta);
  delta.text = content_.push(delta.text);
  if (!delta.calls.empty() && !delta.calls.back().id.empty()) delta.text += content_.flush();
  if (bytes.empty() && !parser_->is_thinking())
    delta.text += content_.pass_hidden(tokenizer_.bytes(id));
  if ((was_thinking || parser_->is_thinking()) && delta.text.empty()) {
    held_scores_.clear();
    num_reasoning_tokens_ += int{delta.calls.empty()};
  }
  if (!parser_->may_start_thinking()) delta.scores = std::exchange(held_scores_, {});
  return delta;
}

Delta Choice::finish(Ending ending) {
  Delta delta{.scores = std::exchange(held_scores_, {})};
  if (!content_.is_stopped()) {
    parser_->push(characters_.finish(), delta);
    parser_->finish(delta);
    delta.text = content_.push(delta.text);
    delta.text += content_.finish();
  }
  delta.met_stop = content_.met_stop();
  delta.num_reasoning_tokens = num_reasoning_tokens_;
  delta.finish_reason =
      ending == Ending::stop && parser_->num_calls() > 0 ? "tool_calls" : name_of(ending);
  return delta;
}

}  // namespace sfi
