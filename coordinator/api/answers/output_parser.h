#pragma once

#include <string>
#include <string_view>

#include "coordinator/api/answers/answer_parser.h"
#include "coordinator/api/answers/xml_arguments.h"

namespace sfi {

// Reads reasoning and calls between tags. White space next to a tag is dropped. A tool call's
// arguments are streamed once its name is known, and text that turns out not to be a call becomes
// content.
class OutputParser : public AnswerParser {
 public:
  // `format` must outlive the parser.
  explicit OutputParser(const OutputFormat& format);

  void push(std::string_view text, Delta& out) override;
  void finish(Delta& out) override;

  int64_t num_calls() const override { return num_calls_; }
  bool is_thinking() const override {
    return state_ == State::thinking || (skips_space_ && num_calls_ == 0);
  }
  bool may_start_thinking() const override { return state_ == State::before_thinking; }
  bool is_done() const override { return state_ == State::done; }

 private:
  enum class State : uint8_t {
    before_thinking,
    thinking,
    text,         // content, in which a tagged call may open
    before_call,  // only white space has come since a call's object could have begun
    head,         // in the object, before its arguments
    arguments,
    rest,          // in the object, after its arguments
    function_tag,  // in the tag that names an XML call
    xml,           // in its arguments
    name,          // of a call in ToolFormat::named
    after_call,
    plain,  // nothing more is looked for
    done,
  };

  // Tracks brackets and strings in JSON text, one character at a time.
  struct Nesting {
    int64_t depth = 0;
    bool in_string = false, escaped = false;

    void advance(char c);
  };

  State content_state() const;
  void step(char c, Delta& out);
  bool reaches(std::string_view tag, std::string& passed);
  void await(std::string_view tag, State found, State missed, Delta& out);
  void read_again(State state, Delta& out);
  void step_before_call(char c, Delta& out);
  void step_in_object(char c, Delta& out);
  void step_in_function_tag(char c, Delta& out);
  void step_in_xml(char c, Delta& out);
  void step_in_name(char c, Delta& out);
  void give_up_call(Delta& out);
  void step_after_call(char c, Delta& out);
  bool try_start_call(const std::string& object, bool is_whole, Delta& out);
  void end_call();

  const OutputFormat& format_;
  State state_;
  bool skips_space_;
  std::string held_;
  size_t object_start_ = 0;  // in `held_`
  Nesting nesting_;
  std::optional<XmlArguments> xml_;
  bool tried_head_ = false;
  int64_t num_calls_ = 0;
};

}  // namespace sfi
