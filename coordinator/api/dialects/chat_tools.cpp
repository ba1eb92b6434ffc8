#include "coordinator/api/dialects/chat_tools.h"

#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "coordinator/api/answers/xml_arguments.h"
#include "text/jinja/dict.h"

namespace sfi {
namespace {

struct ToolChoice {
  bool may_call = true, must_call = false;
  std::optional<std::string> name;
};

ToolChoice read_tool_choice(const JsonField& body) {
  const std::optional<JsonField> choice = body.find("tool_choice");
  if (!choice || choice->raw() == "auto") return {};
  if (choice->raw() == "none") return {.may_call = false};
  if (choice->raw() == "required") return {.must_call = true};
  if (!choice->raw().is_object() || choice->string_or("type", "") != "function")
    choice->reject_as_not("auto, none, required or a function");
  return {.must_call = true, .name = choice->at("function").at("name").string()};
}

// `schema` has its keys in order, and is undefined if the tool takes no arguments.
void add_callable(const JsonField& function, const jinja::Value& schema, OutputFormat& output) {
  const std::string& name = function.at("name").string();
  output.tool_names.push_back(name);
  const bool is_enforced = function.boolean_or("strict", false) || output.must_call;
  if (!is_enforced && output.tools != ToolFormat::xml) return;
  const std::string text = schema.is<jinja::Dict>() ? schema.to_json() : R"({"properties": {}})";
  if (is_enforced) output.tool_schemas[name] = text;
  if (output.tools == ToolFormat::xml)
    output.value_kinds[name] = value_kinds_of(parse_json(text, "a tool's schema"), is_enforced);
}

void bar_calls(const Tokenizer& tokenizer, ChatPrompt& prompt) {
  for (const std::string_view opening :
       {kCallOpening, kCallListOpening, kMistralCallOpening, std::string_view("<|python_tag|>")}) {
    if (const std::optional<Token> token = tokenizer.find_added(opening))
      prompt.barred.push_back(*token);
  }
}

// gpt-oss's template takes the default of an `enum` or a `oneOf` for a string, and fails on others.
jinja::Value with_text_defaults(const jinja::Value& value) {
  using jinja::Value;
  if (const auto* list = value.get<jinja::List>()) {
    std::vector<Value> elements;
    elements.reserve(list->size());
    for (const Value& element : *list) elements.push_back(with_text_defaults(element));
    return Value::list(std::move(elements));
  }
  if (!value.is<jinja::Dict>()) return value;
  const auto lists = [&](const char* key) {
    return value.member(key).is<jinja::List>() && value.member(key).truthy();
  };
  Value::Items items = value.items();
  for (auto& [key, member] : items) {
    const bool must_change =
        key == "default" && !member.is<jinja::Text>() && (lists("enum") || lists("oneOf"));
    member = must_change ? Value::quoted(member.to_json()) : with_text_defaults(member);
  }
  return Value::dict(std::move(items));
}

// gpt-oss's template fails on a tool without a description, which the protocols allow.
jinja::Value with_descriptions(const jinja::Value& tools) {
  using jinja::Value;
  std::vector<Value> described;
  for (const Value& tool : *tools.get<jinja::List>()) {
    Value::Items items = tool.items(), function = tool.member("function").items();
    if (!tool.member("function").member("description").is<jinja::Text>())
      function.emplace_back("description", Value::text(""));
    items.emplace_back("function", Value::dict(std::move(function)));
    described.push_back(Value::dict(std::move(items)));
  }
  return Value::list(std::move(described));
}

}  // namespace

ToolFormat tool_format_of(const ChatTemplate& chat_template) {
  if (chat_template.mentions(kChannelTag)) return ToolFormat::addressed;
  if (chat_template.mentions(kFunctionOpening))
    return chat_template.mentions(kValueOpening) ? ToolFormat::xml : ToolFormat::none;
  if (chat_template.mentions(kCallOpening)) return ToolFormat::tagged;
  if (chat_template.mentions(kCallListOpening)) return ToolFormat::listed;
  // Some of Mistral's templates put an id between a call's name and its arguments.
  if (chat_template.mentions(kMistralCallOpening) && !chat_template.mentions("[CALL_ID]"))
    return chat_template.mentions(kArgumentsOpening) ? ToolFormat::named : ToolFormat::listed;
  return chat_template.mentions("ipython") ? ToolFormat::bare : ToolFormat::none;
}

// All tools go into the prompt whatever `tool_choice` says, so that it still hits the prefix cache.
jinja::Value read_tools(const RequestBody& body, const ServedModel& model, ChatPrompt& prompt) {
  const ToolChoice choice = read_tool_choice(body.fields);
  const std::optional<JsonField> tools = body.fields.find("tools");
  if (!tools || tools->size() == 0) {
    if (choice.must_call) body.fields.at("tool_choice").reject("forces a call: give 'tools' too");
    return jinja::Value::none();
  }
  const ToolFormat format = tool_format_of(*model.chat_template);
  if (format == ToolFormat::none) {
    if (!choice.may_call) return jinja::Value::none();
    tools->reject(
        "needs a chat template that calls tools as Qwen's, Granite's, Mistral's, gpt-oss's or "
        "Llama 3's does, and this model's does not: leave it out, or start the server with "
        "--chat-template");
  }
  const jinja::Value in_order = body.in_order.get().member("tools");
  jinja::Value shown =
      format == ToolFormat::addressed ? with_descriptions(with_text_defaults(in_order)) : in_order;
  if (!choice.may_call) {
    prompt.output.must_not_call = format == ToolFormat::addressed;
    bar_calls(model.tokenizer(), prompt);
    return shown;
  }
  OutputFormat& output = prompt.output;
  output.tools = format;
  output.must_call = choice.must_call;
  output.single_call = !body.fields.boolean_or("parallel_tool_calls", true) || choice.name;
  for (size_t i = 0; i < tools->size(); ++i) {
    const JsonField tool = tools->element(i);
    if (tool.at("type").string() != "function") tool.at("type").reject_as_not("function");
    const JsonField function = tool.at("function");
    if (const auto schema = function.find("parameters");
        schema && !schema->raw().is_object() && function.boolean_or("strict", false))
      schema->reject_as_not("an object");
    if (!choice.name || choice.name == function.at("name").string())
      add_callable(function, in_order.element(i).member("function").member("parameters"), output);
  }
  if (output.tool_names.empty()) {
    body.fields.at("tool_choice")
        .reject(fmt::format("names '{}', which is not among the tools",
                            excerpt(choice.name.value_or(""))));
  }
  return shown;
}

}  // namespace sfi
