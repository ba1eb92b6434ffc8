#include "coordinator/api/answers/channel_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/ids.h"

namespace sfi {
namespace {

constexpr size_t kMostHeaderBytes = 1024;
constexpr std::string_view kRecipientOpening = " to=", kToolPrefix = "functions.";

bool may_be_header(std::string_view text) {
  constexpr std::array kStarts{kHeaderOpening, kChannelTag, kRecipientOpening};
  return std::ranges::any_of(kStarts, [&](std::string_view start) {
    return text.starts_with(start.substr(0, text.size()));
  });
}

std::string_view word_after(std::string_view header, std::string_view tag) {
  const size_t at = header.find(tag);
  if (at == std::string_view::npos) return {};
  header.remove_prefix(at + tag.size());
  return header.substr(0, header.find_first_of(" \n<"));
}

// The tool that a message is for, or nothing. A name that the request gave may hold spaces.
std::string_view called_tool(std::string_view header, const OutputFormat& format) {
  const size_t at = header.find(kRecipientOpening);
  if (format.tools == ToolFormat::none || at == std::string_view::npos) return {};
  std::string_view rest = header.substr(at + kRecipientOpening.size());
  const bool is_prefixed = rest.starts_with(kToolPrefix);
  if (is_prefixed) rest.remove_prefix(kToolPrefix.size());
  std::string_view longest = is_prefixed ? word_after(rest, "") : "";
  for (const std::string& name : format.tool_names) {
    if (name.size() > longest.size() && rest.starts_with(name) && word_after(rest, name).empty())
      longest = name;
  }
  return longest;
}

}  // namespace

void ChannelParser::push(std::string_view text, Delta& out) {
  for (const char c : text) {
    if (part_ == Part::header) {
      step_in_header(c, out);
    } else {
      step_in_body(c, out);
    }
  }
}

void ChannelParser::push_tag(std::string_view tag, Delta& out) {
  if (part_ == Part::done) return;
  if (part_ == Part::header || format_.has_grammar()) {
    push(tag, out);
  } else if (tag == kBodyClosing) {
    end_body();
  } else if (tag == kHeaderOpening || tag == kChannelTag) {  // the model left the closing tag out
    end_body();
    held_ = tag;
  }
}

void ChannelParser::finish(Delta& out) { pass(std::exchange(held_, {}), out); }

// What turns out to be no header is content.
void ChannelParser::step_in_header(char c, Delta& out) {
  held_ += c;
  if (held_.ends_with(kBodyOpening)) {
    start_body(out);
  } else if (!may_be_header(held_) || held_.size() > kMostHeaderBytes) {
    part_ = Part::content;
    pass(std::exchange(held_, {}), out);
  }
}

// A message for a tool that cannot be called, such as the model's own browser, is reasoning.
void ChannelParser::start_body(Delta& out) {
  const std::string header = std::exchange(held_, {});
  const std::string_view channel = word_after(header, kChannelTag);
  if (const std::string_view tool = called_tool(header, format_); !tool.empty()) {
    part_ = Part::arguments;
    out.calls.push_back({num_calls_++, new_id("call_"), std::string(tool)});
  } else {
    const std::string_view recipient = word_after(header, kRecipientOpening);
    const bool is_for_user = recipient.empty() || recipient == "user" || recipient == "assistant";
    part_ = channel != "analysis" && is_for_user ? Part::content : Part::reasoning;
    starts_paragraph_ = part_ == Part::reasoning ? has_reasoning_ : has_content_;
  }
  is_last_ = part_ == Part::arguments || channel == "final";
}

void ChannelParser::step_in_body(char c, Delta& out) {
  held_ += c;
  const std::string_view closing = format_.has_grammar() && !is_last_ ? kBodyClosing : "";
  size_t certain = 0;
  while (!closing.starts_with(std::string_view(held_).substr(certain))) ++certain;
  pass(std::string_view(held_).substr(0, certain), out);
  held_.erase(0, certain);
  if (held_ == kBodyClosing) end_body();
}

void ChannelParser::pass(std::string_view text, Delta& out) {
  if (text.empty() || part_ == Part::header || part_ == Part::done) return;
  if (part_ == Part::arguments) {
    out.append(ToolCall{.index = num_calls_ - 1, .arguments = std::string(text)});
    return;
  }
  const bool is_reasoning = part_ == Part::reasoning;
  std::string& to = is_reasoning ? out.reasoning : out.text;
  if (std::exchange(starts_paragraph_, false)) to += "\n\n";
  to += text;
  (is_reasoning ? has_reasoning_ : has_content_) = true;
}

void ChannelParser::end_body() {
  held_.clear();
  part_ = part_ == Part::arguments && format_.single_call ? Part::done : Part::header;
}

}  // namespace sfi
