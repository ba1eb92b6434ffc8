#include "coordinator/api/dialects/chat_prompt.h"

#include <nlohmann/json.hpp>

#include "common/sha256.h"
#include "coordinator/api/dialects/chat_tools.h"
#include "coordinator/engine/engine.h"
#include "text/jinja/dict.h"

namespace sfi {
namespace {

using jinja::Value;

std::string read_content(const JsonField& content) {
  if (content.is_string()) return content.string();
  if (!content.is_array()) content.reject_as_not("a string or an array of text parts");
  std::string text;
  for (bool first = true; const JsonField& part : content.elements()) {
    const std::string& type = part.at("type").string();
    if (type != "text" && type != "refusal")
      part.at("type").reject_as_not("text or file, which are all that the model reads");
    if (!std::exchange(first, false)) text += '\n';
    text += part.at(type).string();
  }
  return text;
}

constexpr std::array<std::string_view, 7> kEfforts{"none", "minimal", "low", "medium",
                                                   "high", "xhigh",   "max"};

// Its place in kEfforts.
int64_t read_effort(const JsonField& effort) {
  const auto* found = std::ranges::find(kEfforts, effort.string());
  if (found == kEfforts.end())
    effort.reject_as_not("none, minimal, low, medium, high, xhigh or max");
  return found - kEfforts.begin();
}

// Templates differ in how they take an assistant's tool calls.
struct CallStyle {
  bool keeps_null_content;
  bool parses_arguments;
  bool splits_turns = false;
};

// The styles to try, in order: transformers' own; arguments as text, for DeepSeek; no null content;
// and one call in each turn, for Llama 3.2.
constexpr std::array<CallStyle, 4> kCallStyles{
    {{true, true}, {true, false}, {false, true}, {false, true, true}}};

// As in transformers, this mark is appended to a final message that is to be continued, and the
// rendered prompt is cut where it appears.
constexpr std::string_view kContinueMark = "CONTINUE_FINAL_MESSAGE_TAG ";

bool continues(const JsonField& body) { return body.boolean_or("continue_final_message", false); }

// A template that trims the mark's space would have trimmed the message too.
void cut_at_mark(QuotedText& prompt, const JsonField& body) {
  size_t end = prompt.text.rfind(kContinueMark.substr(0, kContinueMark.size() - 1));
  if (end == std::string::npos) {
    body.at("continue_final_message")
        .reject("needs a template that shows the last message, and this model's does not");
  }
  if (!std::string_view(prompt.text).substr(end).starts_with(kContinueMark))
    end = std::string_view(prompt.text).substr(0, end).find_last_not_of(" \t\r\n") + 1;
  prompt.text.resize(end);
  std::erase_if(prompt.quoted, [&](const ByteRange& range) { return range.begin >= end; });
  if (!prompt.quoted.empty()) prompt.quoted.back().end = std::min(prompt.quoted.back().end, end);
}

std::string text_of(const Value& value) {
  return value.is<jinja::Text>() ? std::string(value.as_text().view()) : std::string();
}

// For a template that takes one call a turn: each call gets a turn, followed by its result.
std::vector<Value> with_single_calls(const std::vector<Value>& messages) {
  std::vector<Value> split;
  for (size_t next = 0; next < messages.size();) {
    const Value& message = messages[next++];
    const Value listed = message.member("tool_calls");
    const auto* calls = listed.get<jinja::List>();
    if (calls == nullptr) {
      split.push_back(message);
      continue;
    }
    std::multimap<std::string, Value> results;  // by their calls' ids
    for (; next < messages.size() && text_of(messages[next].member("role")) == "tool"; ++next)
      results.emplace(text_of(messages[next].member("tool_call_id")), messages[next]);
    for (bool is_first = true; const Value& call : *calls) {
      Value::Items turn = message.items();
      if (!std::exchange(is_first, false))
        turn = {{"role", Value::text("assistant")}, {"content", Value::text("")}};
      turn.emplace_back("tool_calls", Value::list({call}));
      split.push_back(Value::dict(std::move(turn)));
      const std::string id = text_of(call.member("id"));
      if (const auto result = results.lower_bound(id);
          result != results.end() && result->first == id)
        split.push_back(results.extract(result).mapped());
    }
    for (const auto& [id, result] : results) split.push_back(result);
  }
  return split;
}

// gpt-oss's template drops every system or developer message but the first. So the leading ones are
// joined, and later ones become the user's.
std::vector<Value> with_one_system_message(const std::vector<Value>& messages) {
  const auto instructs = [&](size_t index) {
    const std::string role = text_of(messages[index].member("role"));
    return role == "system" || role == "developer";
  };
  std::vector<Value> joined;
  for (size_t next = 0; next < messages.size();) {
    if (!instructs(next)) {
      joined.push_back(messages[next++]);
      continue;
    }
    const Value role = next == 0 ? messages[0].member("role") : Value::text("user");
    std::string text;
    for (; next < messages.size() && instructs(next); ++next) {
      const std::string part = text_of(messages[next].member("content"));
      if (!text.empty() && !part.empty()) text += '\n';
      text += part;
    }
    if (joined.empty() || !text.empty())
      joined.push_back(Value::dict({{"role", role}, {"content", Value::quoted(std::move(text))}}));
  }
  return joined;
}

// gpt-oss's template refuses an assistant's text that spells out a header, though quoted text never
// becomes control tokens. So the template sees this in place of the channel tag. No request can
// hold it, as it is not UTF-8, and it has the tag's size, so the quoted ranges stay right.
constexpr std::string_view kMaskedChannelTag = "\xFF|channel|>";
static_assert(kMaskedChannelTag.size() == kChannelTag.size());

// Returns whether `text` held `from`.
bool replace_tag(std::string& text, std::string_view from, std::string_view to) {
  const size_t first = text.find(from);
  for (size_t at = first; at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return first != std::string::npos;
}

void mask_channel_tags(Value& message) {
  if (text_of(message.member("role")) != "assistant") return;
  for (const char* key : {"content", "reasoning", "reasoning_content"}) {
    std::string text = text_of(message.member(key));
    if (!replace_tag(text, kChannelTag, kMaskedChannelTag)) continue;
    Value::Items items = message.items();
    items.emplace_back(key, Value::quoted(std::move(text)));
    message = Value::dict(std::move(items));
  }
}

// Reads OpenAI's messages into what transformers gives a template.
class ConversationReader {
 public:
  ConversationReader(const RequestBody& body, const ServedModel& model, CallStyle style)
      : body_(body), model_(model), template_(*model.chat_template), style_(style) {}

  // Whether another style would give another conversation.
  bool style_matters() const { return style_matters_; }

  Conversation read(ChatPrompt& prompt) {
    const JsonField& fields = body_.fields;
    Conversation conversation{
        .add_generation_prompt = fields.boolean_or("add_generation_prompt", !continues(fields)),
        .variables = read_variables()};
    if (conversation.add_generation_prompt && continues(fields))
      fields.at("continue_final_message").reject("needs 'add_generation_prompt' to be false");
    conversation.tools = read_tools(body_, model_, prompt);
    std::vector<Value> messages;
    const JsonField given = fields.at("messages");
    messages.reserve(given.size());
    for (size_t i = 0; i < given.size(); ++i) messages.push_back(read_message(given.element(i), i));
    if (messages.empty()) given.reject("is empty: give at least one message");
    if (continues(fields)) {
      Value::Items last = messages.back().items();
      const JsonField message = given.element(given.size() - 1);
      last.emplace_back("content", content_of(message, read_content(message.at("content")) +
                                                           std::string(kContinueMark)));
      messages.back() = Value::dict(std::move(last));
    }
    if (format_ == ToolFormat::addressed) {
      messages = with_one_system_message(messages);
      for (Value& message : messages) mask_channel_tags(message);
    }
    conversation.messages =
        Value::list(style_.splits_turns ? with_single_calls(messages) : std::move(messages));
    return conversation;
  }

 private:
  Value::Items read_variables() {
    Value::Items variables = model_.template_variables;
    if (const auto effort = body_.fields.find("reasoning_effort")) {
      if (format_ == ToolFormat::addressed) {  // gpt-oss knows only low, medium and high
        const std::string_view nearest =
            kEfforts.at(std::clamp<int64_t>(read_effort(*effort), 2, 4));
        variables.emplace_back("reasoning_effort", Value::text(std::string(nearest)));
      } else if (template_.mentions("reasoning_effort")) {
        variables.emplace_back("reasoning_effort", Value::quoted(effort->string()));
      } else if (!template_.mentions("enable_thinking")) {
        effort->reject("is not a setting of this model's template: leave it out");
      } else {
        variables.emplace_back("enable_thinking", Value::boolean(read_effort(*effort) > 0));
      }
    }
    if (const auto thinks = body_.fields.find("enable_thinking"))
      variables.emplace_back("enable_thinking", Value::boolean(thinks->boolean()));
    if (const auto given = body_.fields.find("chat_template_kwargs");
        given && !given->keys().empty()) {
      std::ranges::move(body_.in_order.get().member("chat_template_kwargs").items(),
                        std::back_inserter(variables));
    }
    return variables;
  }

  // All messages share one copy of each key and role, which halves a long chat's memory.
  const Value& word(const std::string& text) {
    const auto [entry, is_new] = words_.try_emplace(text);
    if (is_new) entry->second = Value::text(text);
    return entry->second;
  }

  Value message_of(Value::Items items) {
    jinja::Dict::Entries entries;
    entries.reserve(items.size());
    for (auto& [key, value] : items) entries.emplace_back(word(key), std::move(value));
    return Value(jinja::Dict(std::move(entries)));
  }

  Value read_role(const JsonField& role) {
    if (role.string() == "developer" && !template_.mentions("developer")) return word("system");
    for (const char* known : {"system", "developer", "user", "assistant", "tool", "ipython"}) {
      if (role.string() == known) return word(known);
    }
    role.reject_as_not("system, developer, user, assistant or tool");
  }

  static std::optional<JsonField> reasoning_of(const JsonField& message) {
    return message.find(message.find("reasoning") ? "reasoning" : "reasoning_content");
  }

  // Mistral's templates take reasoning only as a part of the content.
  Value content_of(const JsonField& message, const std::string& text) {
    const std::optional<JsonField> reasoning = reasoning_of(message);
    if (!reasoning || message.at("role").string() != "assistant" ||
        !template_.mentions(kMistralThinkOpening))
      return Value::quoted(text);
    return Value::list({Value::dict({{"type", word("thinking")},
                                     {"thinking", Value::quoted(reasoning->string())}}),
                        Value::dict({{"type", word("text")}, {"text", Value::quoted(text)}})});
  }

  Value read_message(const JsonField& message, size_t index) {
    Value::Items items{{"role", read_role(message.at("role"))}};
    const bool is_assistant = message.at("role").string() == "assistant";
    const std::optional<JsonField> content =
        is_assistant ? message.find("content") : message.at("content");
    items.emplace_back("content", content_of(message, content ? read_content(*content) : ""));
    if (const auto name = message.find("name"))
      items.emplace_back("name", Value::quoted(name->string()));
    if (const auto id = message.find("tool_call_id"))
      items.emplace_back("tool_call_id", call_id(id->string()));
    for (const char* key : {"function_call", "audio"}) {
      if (const auto field = message.find(key)) field->reject("is not supported: leave it out");
    }
    if (const std::optional<JsonField> reasoning = reasoning_of(message)) {
      const Value text = Value::quoted(reasoning->string());
      items.insert(items.end(), {{"reasoning", text}, {"reasoning_content", text}});
    }
    std::vector<Value> calls;
    if (const auto given = message.find("tool_calls")) {
      for (const JsonField& call : given->elements())
        calls.push_back(read_call(call, index, calls.size()));
    }
    if (calls.empty()) return message_of(std::move(items));
    if ((format_ == ToolFormat::tagged || format_ == ToolFormat::listed) &&
        !template_.mentions("tool_calls")) {
      items.emplace_back("content", with_calls(content ? read_content(*content) : "", calls));
      return message_of(std::move(items));
    }
    if (format_ == ToolFormat::addressed && content) join_reasoning(message, items);
    style_matters_ |= !content || calls.size() > 1;
    if (!content && style_.keeps_null_content && !items[1].second.is<jinja::List>())
      items.emplace_back("content", Value::none());
    items.emplace_back("tool_calls", Value::list(std::move(calls)));
    return message_of(std::move(items));
  }

  // Before a call, gpt-oss's template takes content as reasoning, and refuses to have both.
  static void join_reasoning(const JsonField& message, Value::Items& items) {
    const std::optional<JsonField> reasoning = reasoning_of(message);
    const std::string content = read_content(message.at("content"));
    if (!reasoning || reasoning->string().empty() || content.empty()) return;
    const Value both = Value::quoted(reasoning->string() + "\n\n" + content);
    items.insert(items.end(),
                 {{"content", Value::text("")}, {"reasoning", both}, {"reasoning_content", both}});
  }

  // SmolLM3's and Granite 3's templates ask for calls, but leave a message's `tool_calls` out of
  // the prompt. So the calls join its content, as the model wrote them.
  Value with_calls(const std::string& content, const std::vector<Value>& calls) const {
    QuotedText all;
    const auto quote = [&](const std::string& text) {
      if (!text.empty()) all.quoted.push_back({all.text.size(), all.text.size() + text.size()});
      all.text += text;
    };
    quote(content);
    const bool is_list = format_ == ToolFormat::listed;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (is_list) {
        all.text += i == 0 ? fmt::format("{}[", kCallListOpening) : ", ";
      } else {
        all.text += fmt::format("{}{}\n", all.text.empty() ? "" : "\n", kCallOpening);
      }
      quote(calls[i].member("function").to_json());
      if (!is_list) all.text += fmt::format("\n{}", kCallClosing);
    }
    if (is_list) all.text += ']';
    return Value(jinja::Text(std::move(all)));
  }

  // Templates take the arguments as an object. Text that is not JSON, which a model may well have
  // written, stays text.
  Value parse_arguments(const JsonField& field) {
    const std::string& text = field.string();
    num_argument_values_ +=
        std::ranges::count_if(text, [](char c) { return c == ',' || c == '[' || c == '{'; });
    if (num_argument_values_ > model_.limits.json.max_values) {
      field.reject(fmt::format(
          "and those before it hold more than the limit of {} JSON values (--max-json-values)",
          model_.limits.json.max_values));
    }
    try {
      return style_.parses_arguments ? Value::from_json(text.empty() ? "{}" : text)
                                     : Value::quoted(text);
    } catch (const InputError&) {
      return Value::quoted(text);
    }
  }

  // Mistral's older templates refuse an id of any other length than nine.
  Value call_id(const std::string& id) const {
    constexpr size_t kMistralSize = 9;
    const bool must_change = id.size() != kMistralSize && format_ == ToolFormat::listed &&
                             template_.mentions(kMistralCallOpening);
    return Value::quoted(must_change ? sha256_hex(id).substr(0, kMistralSize) : id);
  }

  Value read_call(const JsonField& call, size_t message_index, size_t index) {
    const JsonField function = call.at("function");
    Value arguments = Value::dict({});
    if (const auto given = function.find("arguments"); given && given->raw().is_object()) {
      const Value calls =
          body_.in_order.get().member("messages").element(message_index).member("tool_calls");
      arguments = calls.element(index).member("function").member("arguments");
    } else if (given) {
      arguments = parse_arguments(*given);
    }
    return Value::dict(
        {{"id", call_id(call.string_or("id", ""))},
         {"type", Value::text("function")},
         {"function", Value::dict({{"name", Value::quoted(function.at("name").string())},
                                   {"arguments", arguments}})}});
  }

  const RequestBody& body_;
  const ServedModel& model_;
  const ChatTemplate& template_;
  const ToolFormat format_ = tool_format_of(template_);
  CallStyle style_;
  std::map<std::string, Value> words_;
  bool style_matters_ = false;
  int64_t num_argument_values_ = 0;
};

// Whether the prompt ends inside a reasoning block, or the model may open one. A tag counts only if
// the template wrote it, and not a message.
Reasoning reasoning_after(const QuotedText& prompt, const ServedModel& model) {
  if (model.chat_template->mentions(kChannelTag)) return Reasoning::channels;
  std::string_view end(prompt.text);
  if (!prompt.quoted.empty()) end.remove_prefix(prompt.quoted.back().end);
  end = end.substr(0, end.find_last_not_of(" \t\r\n") + 1);
  if (end.ends_with(kThinkOpening)) return Reasoning::open;
  const bool reasons = model.chat_template->mentions(kThinkClosing) ||
                       model.tokenizer().find_added(kThinkOpening) ||
                       model.chat_template->mentions(kMistralThinkClosing);
  return reasons && !end.ends_with(kThinkClosing) ? Reasoning::may_open : Reasoning::none;
}

int64_t count_values(const Json& value) {
  int64_t count = 1;
  if (!value.is_structured()) return count;
  for (const Json& element : value) count += count_values(element);
  return count;
}

// Refuses oversized chats before rendering, which takes many times the memory of a body with many
// small parts. Each message takes at least one token.
void check_size(const JsonField& body, const ServedModel& model) {
  const int64_t limit = model.limits.max_messages;
  const JsonField messages = body.at("messages");
  const int64_t count = messages.is_array() ? std::ssize(messages.raw()) : 0;
  if (count >= model.max_context) {
    throw InputError(describe_long_prompt(fmt::format("at least {}", count), model.max_context) +
                         ". Shorten the chat",
                     "messages", "context_length_exceeded");
  }
  if (count > limit)
    messages.reject(fmt::format("holds more than the limit of {} (--max-messages)", limit));
  if (const auto variables = body.find("chat_template_kwargs");
      variables && count_values(variables->raw()) > 4 * limit)
    variables->reject(
        fmt::format("holds more than {} values (four times --max-messages)", 4 * limit));
}

}  // namespace

ChatPrompt read_chat_prompt(const RequestBody& body, const ServedModel& model) {
  if (!model.chat_template) {
    throw InputError(
        "this model has no chat template: use /v1/completions, or start the server with "
        "--chat-template",
        "messages", "no_chat_template");
  }
  check_size(body.fields, model);
  // gpt-oss's template would drop all of a turn's calls but the first, and not fail.
  const bool is_addressed = tool_format_of(*model.chat_template) == ToolFormat::addressed;
  for (size_t style = is_addressed ? kCallStyles.size() - 1 : 0;; ++style) {
    ChatPrompt prompt;
    ConversationReader reader(body, model, kCallStyles.at(style));
    const Conversation conversation = reader.read(prompt);
    try {
      prompt.rendered = model.chat_template->render(conversation);
    } catch (const InputError&) {
      if (!reader.style_matters() || style + 1 == kCallStyles.size()) throw;
      continue;
    }
    if (is_addressed) replace_tag(prompt.rendered.text, kMaskedChannelTag, kChannelTag);
    if (continues(body.fields)) {
      cut_at_mark(prompt.rendered, body.fields);
      if (is_addressed && prompt.output.must_call)
        body.fields.at("tool_choice").reject("forces a call, which cannot continue a message");
      if (is_addressed) prompt.output = {};
    } else {
      prompt.output.reasoning = reasoning_after(prompt.rendered, model);
    }
    return prompt;
  }
}

void set_chat_prompt(ChatPrompt prompt, const ServedModel& model, Request& request) {
  request.prompts.push_back(model.encode_prompt(prompt.rendered.text, prompt.encoding()));
  request.reply.output = std::move(prompt.output);
  for (const Token token : prompt.barred) request.biases[token] = -100;
}

std::vector<Token> single_turn_prompt(const ServedModel& model, const std::string& message) {
  const Json body = {{"messages", Json::array({{{"role", "user"}, {"content", message}}})},
                     {"chat_template_kwargs", {{"enable_thinking", false}}}};
  ChatPrompt prompt =
      read_chat_prompt({{body, ""}, [&] { return Value::from_json(dump_json(body)); }}, model);
  if (prompt.output.reasoning == Reasoning::channels)  // gpt-oss has no `enable_thinking`
    prompt.rendered.text += fmt::format("{}final{}", kChannelTag, kBodyOpening);
  return model.encode_prompt(prompt.rendered.text, prompt.encoding());
}

}  // namespace sfi
