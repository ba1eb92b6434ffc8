#pragma once

#include <string_view>

#include "coordinator/api/answers/delta.h"

namespace sfi {

// Splits a chat model's text into reasoning, content and tool calls as it arrives. The result does
// not depend on how the text is split between calls of `push`.
class AnswerParser {
 public:
  AnswerParser() = default;
  AnswerParser(const AnswerParser&) = delete;
  AnswerParser& operator=(const AnswerParser&) = delete;
  virtual ~AnswerParser() = default;

  // These three append to `out`. `text` must not split a UTF-8 character.
  virtual void push(std::string_view text, Delta& out) = 0;
  // For a tag that came as a control token.
  virtual void push_tag(std::string_view tag, Delta& out) { push(tag, out); }
  virtual void finish(Delta& out) = 0;

  virtual int64_t num_calls() const = 0;
  // What only frames the reasoning counts as part of it.
  virtual bool is_thinking() const = 0;
  virtual bool may_start_thinking() const = 0;
  // Whether only one tool call was allowed, and it is complete.
  virtual bool is_done() const = 0;
};

}  // namespace sfi
