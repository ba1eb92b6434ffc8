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

std::string_view first_word(std::string_view text) {
  return text.substr(0, text.find_first_of(" \n<{"));
}

// The header from its last channel tag on, or all of it if it has none.
std::string_view from_last_channel(std::string_view header) {
  const size_t at = header.rfind(kChannelTag);
  return at == std::string_view::npos ? header : header.substr(at);
}

// The tool that `rest` starts by naming, or nothing. A name that the request gave may hold spaces.
std::string_view called_tool(std::string_view rest, const OutputFormat& format) {
  if (format.tools == ToolFormat::none) return {};
  const bool is_prefixed = rest.starts_with(kToolPrefix);
  if (is_prefixed) rest.remove_prefix(kToolPrefix.size());
  std::string_view longest = is_prefixed ? first_word(rest) : "";
  for (const std::string& name : format.tool_names) {
    if (name.size() > longest.size() && rest.starts_with(name) &&
        first_word(rest.substr(name.size())).empty())
      longest = name;
  }
  return longest;
}

// What follows the role, channel, recipients and type in a header that has no kBodyOpening.
std::string_view text_after_fields(std::string_view header, const OutputFormat& format) {
  std::string_view rest = from_last_channel(header);
  // A field also matches if the header ends partway through it.
  const auto skip = [&](std::string_view field) {
    if (!rest.starts_with(field) && !field.starts_with(rest)) return false;
    rest.remove_prefix(std::min(field.size(), rest.size()));
    return true;
  };
  const auto skip_word = [&](std::initializer_list<std::string_view> usual) {
    if (std::ranges::none_of(usual, skip)) skip(first_word(rest));
  };
  if (skip(kHeaderOpening)) skip_word({"assistant"});
  if (skip(kChannelTag)) skip_word({"analysis", "commentary", "final"});
  skip("?");  // the model sometimes writes "commentary?"
  while (!rest.empty() && skip(kRecipientOpening)) {
    const std::string_view tool = called_tool(rest, format);
    skip(kToolPrefix);
    for (const std::string& name : format.tool_names) {
      if (name.starts_with(rest)) return {};
    }
    skip(tool.empty() ? first_word(rest) : tool);
  }
  const bool has_recipient = header.find(kRecipientOpening) < header.size() - rest.size();
  skip(" ");
  if (skip(kTypeTag)) {
    skip_word({"json"});
  } else if (has_recipient && !skip("json")) {
    skip("code");
  }
  skip(kBodyOpening);
  return rest.substr(std::min(rest.find_first_not_of(" \n"), rest.size()));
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
  const bool ends_message = tag == kBodyClosing || tag == kHeaderOpening;
  if (format_.has_grammar() || (part_ == Part::header && !ends_message)) {
    push(tag, out);
  } else if (ends_message || tag == kChannelTag) {  // the model may leave the closing tag out
    if (part_ == Part::header) flush_header(out);
    end_body();
    if (tag != kBodyClosing) held_ = tag;
  }
}

void ChannelParser::finish(Delta& out) {
  if (part_ == Part::header) flush_header(out);
  pass(std::exchange(held_, {}), out);
}

// What turns out to be no header is content.
void ChannelParser::step_in_header(char c, Delta& out) {
  held_ += c;
  if (held_.ends_with(kBodyOpening)) {
    start_body(std::exchange(held_, {}), out);
  } else if (!may_be_header(held_)) {
    part_ = Part::content;
    pass(std::exchange(held_, {}), out);
  } else if (held_.size() > kMostHeaderBytes) {
    flush_header(out);
  }
}

// If the model left kBodyOpening out, the body is what follows the header's fields. A header that
// was only cut short has no such text, and is dropped.
void ChannelParser::flush_header(Delta& out) {
  const std::string held = std::exchange(held_, {});
  const std::string_view body = text_after_fields(held, format_);
  if (body.empty()) return;
  start_body(std::string_view(held).substr(0, held.size() - body.size()), out);
  pass(body, out);
}

// A message for a tool that cannot be called, such as the model's own browser, is reasoning.
void ChannelParser::start_body(std::string_view header, Delta& out) {
  const auto is_on = [&](const char* channel) {
    return from_last_channel(header).starts_with(std::string(kChannelTag) + channel);
  };
  std::string_view tool;
  bool is_for_user = true;
  for (size_t at = header.find(kRecipientOpening); tool.empty() && at != std::string_view::npos;
       at = header.find(kRecipientOpening, at + 1)) {
    const std::string_view rest = header.substr(at + kRecipientOpening.size());
    const std::string_view recipient = first_word(rest);
    is_for_user &= recipient.empty() || recipient == "user" || recipient == "assistant";
    tool = called_tool(rest, format_);
  }
  if (!tool.empty()) {
    part_ = Part::arguments;
    out.calls.push_back({num_calls_++, new_id("call_"), std::string(tool)});
  } else {
    part_ = !is_on("analysis") && is_for_user ? Part::content : Part::reasoning;
    starts_paragraph_ = part_ == Part::reasoning ? has_reasoning_ : has_content_;
  }
  is_last_ = part_ == Part::arguments || is_on("final");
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
