#pragma once

#include <string>

#include "coordinator/api/answers/answer_parser.h"
#include "text/output_format.h"

namespace sfi {

// Reads gpt-oss's messages. One that is for a tool is a call, the `analysis` channel is reasoning,
// and the rest is content. A tag that is spelled out in a body is text, except under a grammar,
// which cannot tell the two apart.
class ChannelParser : public AnswerParser {
 public:
  // `format` must outlive the parser.
  explicit ChannelParser(const OutputFormat& format) : format_(format) {}

  void push(std::string_view text, Delta& out) override;
  void push_tag(std::string_view tag, Delta& out) override;
  void finish(Delta& out) override;

  int64_t num_calls() const override { return num_calls_; }
  bool is_thinking() const override { return part_ == Part::header || part_ == Part::reasoning; }
  bool may_start_thinking() const override { return false; }
  bool is_done() const override { return part_ == Part::done; }

 private:
  enum class Part : uint8_t { header, reasoning, content, arguments, done };

  void step_in_header(char c, Delta& out);
  void flush_header(Delta& out);
  void start_body(std::string_view header, Delta& out);
  void step_in_body(char c, Delta& out);
  void pass(std::string_view text, Delta& out);
  void end_body();

  const OutputFormat& format_;
  Part part_ = Part::header;
  bool is_last_ = false;  // whether a grammar ends the answer with this body
  bool has_reasoning_ = false, has_content_ = false;
  bool starts_paragraph_ = false;
  std::string held_;
  int64_t num_calls_ = 0;
};

}  // namespace sfi
