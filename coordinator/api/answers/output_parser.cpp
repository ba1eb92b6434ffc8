#include "coordinator/api/answers/output_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/ids.h"
#include "text/jinja/value.h"

namespace sfi {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kMaxHeldSpaces = 64;

bool is_space(char c) { return kSpaces.find(c) != std::string_view::npos; }

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

}  // namespace

void OutputParser::Nesting::advance(char c) {
  if (in_string) {
    in_string = escaped || c != '"';
    escaped = !escaped && c == '\\';
    return;
  }
  in_string = c == '"';
  depth += int{c == '{' || c == '['} - int{c == '}' || c == ']'};
}

OutputParser::OutputParser(const OutputFormat& format)
    : format_(format), state_(content_state()), skips_space_(format.reasoning == Reasoning::open) {
  if (format.reasoning == Reasoning::may_open) state_ = State::before_thinking;
  if (format.reasoning == Reasoning::open) state_ = State::thinking;
}

OutputParser::State OutputParser::content_state() const {
  if (format_.tools == ToolFormat::none) return State::plain;
  return format_.has_call_tags() ? State::text : State::before_call;
}

void OutputParser::push(std::string_view text, Delta& out) {
  for (const char c : text) step(c, out);
}

void OutputParser::finish(Delta& out) {
  if (state_ == State::before_thinking) read_again(content_state(), out);
  const std::string held = std::exchange(held_, {});
  const bool is_blank = without_leading_space(held).empty();
  if (state_ == State::after_call || (is_blank && (state_ == State::thinking || num_calls_ > 0)))
    return;
  (state_ == State::thinking ? out.reasoning : out.text) += held;
}

// Moves the held text to `passed`, except trailing white space and what may be the start of `tag`.
// Returns whether the held text now ends in the whole tag.
bool OutputParser::reaches(std::string_view tag, std::string& passed) {
  size_t certain = 0;
  while (!tag.starts_with(without_leading_space(std::string_view(held_).substr(certain))) ||
         held_.size() - certain > kMaxHeldSpaces + tag.size()) {
    ++certain;
  }
  passed.append(held_, 0, certain);
  held_.erase(0, certain);
  return held_.ends_with(tag);
}

// Waits for a tag that can only come next. Goes to `found` once the tag is whole, or parses the
// held text again in state `missed` once it cannot be the tag.
void OutputParser::await(std::string_view tag, State found, State missed, Delta& out) {
  const std::string_view seen = without_leading_space(held_);
  if (seen == tag) {
    held_.clear();
    state_ = found;
    skips_space_ = true;
  } else if (!tag.starts_with(seen) || held_.size() > kMaxHeldSpaces + tag.size()) {
    read_again(missed, out);
  }
}

void OutputParser::read_again(State state, Delta& out) {
  state_ = state;
  push(std::exchange(held_, {}), out);
}

void OutputParser::step(char c, Delta& out) {
  if (state_ == State::done || (skips_space_ && is_space(c))) return;
  skips_space_ = false;
  held_ += c;
  switch (state_) {
    case State::before_thinking:
      await(kThinkOpening, State::thinking, content_state(), out);
      break;
    case State::thinking:
      if (reaches(kThinkClosing, out.reasoning)) await(kThinkClosing, content_state(), state_, out);
      break;
    case State::text:
      if (reaches(kCallOpening, out.text)) state_ = State::before_call;
      break;
    case State::before_call:
      step_before_call(c, out);
      break;
    case State::function_tag:
      step_in_function_tag(c, out);
      break;
    case State::xml:
      step_in_xml(c, out);
      break;
    case State::name:
      step_in_name(c, out);
      break;
    case State::after_call:
      step_after_call(c, out);
      break;
    case State::plain:
      out.text += std::exchange(held_, {});
      break;
    default:
      step_in_object(c, out);
  }
}

void OutputParser::step_before_call(char c, Delta& out) {
  if (format_.tools == ToolFormat::named) {
    if (!is_space(c)) state_ = State::name;
    object_start_ = held_.size() - 1;
  } else if (c == '{') {
    state_ = State::head;
    object_start_ = held_.size() - 1;
    nesting_ = {.depth = 1};
    tried_head_ = false;
  } else if (c == '<' && format_.tools == ToolFormat::xml) {
    state_ = State::function_tag;
    object_start_ = held_.size() - 1;
  } else if (!is_space(c) && (c != '[' || format_.tools == ToolFormat::bare)) {
    give_up_call(out);
  }
}

void OutputParser::give_up_call(Delta& out) {
  out.text += std::exchange(held_, {});
  state_ = format_.has_call_tags() ? State::text : State::plain;
}

void OutputParser::step_in_function_tag(char c, Delta& out) {
  const std::string_view tag = std::string_view(held_).substr(object_start_);
  if (c == '\n' || !tag.starts_with(kFunctionOpening.substr(0, tag.size()))) {
    give_up_call(out);
  } else if (c == '>') {
    const std::string name(
        tag.substr(kFunctionOpening.size(), tag.size() - kFunctionOpening.size() - 1));
    if (name.empty()) {
      give_up_call(out);
      return;
    }
    out.calls.push_back({num_calls_++, new_id("call_"), name, "{"});
    xml_.emplace(format_, name);
    held_.clear();
    state_ = State::xml;
  }
}

void OutputParser::step_in_xml(char c, Delta& out) {
  held_.clear();
  ToolCall more{.index = num_calls_ - 1};
  if (xml_->step(c, more.arguments)) end_call();
  if (!more.arguments.empty()) out.append(more);
}

// The arguments are then read as if they stood in a call's object.
void OutputParser::step_in_name(char c, Delta& out) {
  constexpr size_t kMostNameBytes = 1024;
  const std::string_view text = std::string_view(held_).substr(object_start_);
  if (c == '\n' || text == kArgumentsOpening || (text.size() > kMostNameBytes && is_space(c))) {
    give_up_call(out);
  } else if (text.ends_with(kArgumentsOpening)) {
    out.calls.push_back({num_calls_++, new_id("call_"),
                         std::string(text.substr(0, text.size() - kArgumentsOpening.size()))});
    held_.clear();
    nesting_ = {.depth = 1};
    skips_space_ = true;
    state_ = State::arguments;
  }
}

// Llama 3 puts a semicolon between calls, and some models put a list of them between the tags.
void OutputParser::step_after_call(char c, Delta& out) {
  const bool is_tagged = format_.has_call_tags();
  if (without_leading_space(held_).size() == 1 && (is_tagged ? c == ',' || c == ']' : c == ';')) {
    held_.clear();
    if (c != ']') state_ = State::before_call;
    return;
  }
  await(kCallClosing, content_state(), content_state(), out);
}

void OutputParser::step_in_object(char c, Delta& out) {
  const bool is_outside_strings = !nesting_.in_string;
  nesting_.advance(c);
  const bool meets_tag = is_outside_strings && c == '<';  // the model left out a brace
  if (state_ == State::head) {
    if (is_outside_strings && c == '{' && nesting_.depth == 2 &&
        !std::exchange(tried_head_, true) &&
        try_start_call(held_.substr(object_start_) + "}}", false, out)) {
      state_ = State::arguments;
    } else if (nesting_.depth == 0 && try_start_call(held_.substr(object_start_), true, out)) {
      end_call();
    } else if (nesting_.depth == 0 || meets_tag) {
      give_up_call(out);
    }
    return;
  }
  held_.clear();
  if (meets_tag || nesting_.depth == 0) {
    end_call();
    if (meets_tag) step(c, out);
  } else if (state_ == State::arguments) {
    out.append(ToolCall{.index = num_calls_ - 1, .arguments = {c}});
    if (nesting_.depth > 1) return;
    state_ = State::rest;
    if (format_.tools == ToolFormat::named) end_call();
  }
}

// Starts a tool call if `object` is one. Unless `is_whole`, `object` is the text up to the brace
// that opens the arguments, with closing braces added so that it parses.
bool OutputParser::try_start_call(const std::string& object, bool is_whole, Delta& out) try {
  const Json parsed = parse_json(object, "a tool call");
  const JsonField call(parsed, "");
  const std::string& name = call.at("name").string();
  // Bare JSON that names no tool is an ordinary answer.
  if (name.empty() ||
      (format_.tools == ToolFormat::bare && std::ranges::count(format_.tool_names, name) == 0))
    return false;
  const char* key = call.find("parameters") && !call.find("arguments") ? "parameters" : "arguments";
  const std::optional<JsonField> given = call.find(key);
  std::string arguments(is_whole ? "{}" : "{");
  if (!is_whole) {
    if (!given || !given->raw().is_object()) return false;
  } else if (given) {
    arguments = given->is_string() ? given->string()
                                   : jinja::Value::from_json(object).member(key).to_json();
  }
  out.calls.push_back({num_calls_++, new_id("call_"), name, std::move(arguments)});
  held_.clear();
  return true;
} catch (const InputError&) {
  return false;
}

void OutputParser::end_call() { state_ = format_.single_call ? State::done : State::after_call; }

}  // namespace sfi
