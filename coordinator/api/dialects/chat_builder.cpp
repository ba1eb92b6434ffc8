#include "coordinator/api/dialects/chat_builder.h"

namespace sfi {
namespace {

// Parts are joined as a chat's text parts are, so that one conversation has one prompt in every
// protocol.
void append_part(Json& joined, const std::string& text) {
  if (joined.is_null()) joined = "";
  auto& all = joined.get_ref<std::string&>();
  if (!all.empty() && !text.empty()) all += '\n';
  all += text;
}

}  // namespace

ChatBuilder::ChatBuilder(const RequestBody& body, const JsonField& items, const ServedModel& model)
    : body_(body), items_(items), model_(model) {
  if (items.is_array() && std::ssize(items.raw()) > model.limits.max_messages) refuse_length();
  // Parts of these never reach the prompt, so its limit does not bound them.
  constexpr int64_t kMostBytes = 4 * kMiB;
  for (const char* key : {"tools", "text"}) {
    if (const auto field = body.fields.find(key);
        field && std::ssize(dump_json(field->raw())) > kMostBytes)
      field->reject(fmt::format("is over the limit of {}: shorten it", format_bytes(kMostBytes)));
  }
  if (const auto variables = body.fields.find("chat_template_kwargs"))
    set("chat_template_kwargs", variables->raw());
}

bool ChatBuilder::ends_with(const char* role) const {
  return !messages_.empty() && messages_.back().at("role") == role;
}

void ChatBuilder::refuse_length() const {
  items_.reject(fmt::format("holds more than the limit of {} messages (--max-messages)",
                            model_.limits.max_messages));
}

Json& ChatBuilder::add_message(const char* role) {
  if (std::ssize(messages_) == model_.limits.max_messages) refuse_length();
  return messages_.emplace_back(Json{{"role", role}});
}

void ChatBuilder::add_instructions(const std::string& text) {
  if (text.empty()) return;
  append_part(last_or_new(messages_.empty() || ends_with("system") ? "system" : "user")["content"],
              text);
}

void ChatBuilder::add_user_text(const std::string& text) {
  append_part(last_or_new("user")["content"], text);
}

void ChatBuilder::add_assistant_text(const std::string& text) {
  Json& message = last_or_new("assistant");
  if (!text.empty()) append_part(message["content"], text);
}

void ChatBuilder::add_reasoning(const std::string& text) {
  if (!text.empty()) append_part(last_or_new("assistant")["reasoning"], text);
}

void ChatBuilder::add_call(const std::string& id, const std::string& name,
                           const std::string& arguments) {
  last_or_new("assistant")["tool_calls"].push_back(
      {{"id", id}, {"function", {{"name", name}, {"arguments", arguments}}}});
}

void ChatBuilder::add_result(const std::string& call_id, const std::string& text) {
  add_message("tool").update({{"tool_call_id", call_id}, {"content", text}});
}

void ChatBuilder::add_tool(const std::string& name, const JsonField& given,
                           jinja::Value parameters) {
  using jinja::Value;
  Value::Items function{{"name", Value::quoted(name)}};
  if (const auto description = given.find("description"))
    function.emplace_back("description", Value::quoted(description->string()));
  if (parameters.is<jinja::Dict>()) function.emplace_back("parameters", std::move(parameters));
  tools_.push_back(Value::dict(
      {{"type", Value::text("function")}, {"function", Value::dict(std::move(function))}}));
  chat_["tools"].push_back(
      {{"type", "function"},
       {"function", {{"name", name}, {"strict", given.boolean_or("strict", false)}}}});
}

void ChatBuilder::force_call(const std::string& name) {
  set("tool_choice", {{"type", "function"}, {"function", {{"name", name}}}});
}

bool ChatBuilder::ends_in_assistant_text() const {
  return ends_with("assistant") && messages_.back().contains("content") &&
         !messages_.back().contains("tool_calls");
}

ChatPrompt ChatBuilder::render() try {
  if (messages_.empty()) items_.reject("is empty: give at least one message");
  const auto ordered = [&] {
    jinja::Value::Items items{{"tools", jinja::Value::list(tools_)}};
    if (chat_.contains("chat_template_kwargs"))
      items.emplace_back("chat_template_kwargs", in_order().member("chat_template_kwargs"));
    return jinja::Value::dict(std::move(items));
  };
  return read_chat_prompt({{chat_, ""}, ordered}, model_);
} catch (const InputError& error) {
  if (error.field() != "messages") throw;
  throw InputError(error.what(), items_.path(), error.code());
}

}  // namespace sfi
