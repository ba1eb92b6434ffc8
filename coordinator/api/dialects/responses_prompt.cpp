#include "coordinator/api/dialects/responses_prompt.h"

#include "coordinator/api/dialects/chat_builder.h"

namespace sfi {
namespace {

std::string joined_parts(const JsonField& content) {
  if (content.is_string()) return content.string();
  if (!content.is_array()) content.reject_as_not("a string or an array of text parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    const JsonField part = content.element(i);
    const std::string& type = part.at("type").string();
    if (!type.ends_with("text") && type != "refusal")
      part.at("type").reject_as_not("text or input_file, which are all that the model reads");
    text.append(i > 0 ? "\n" : "").append(part.at(type == "refusal" ? type : "text").string());
  }
  return text;
}

void add_message_item(const JsonField& item, ChatBuilder& chat) {
  const JsonField role = item.at("role");
  const std::string text = joined_parts(item.at("content"));
  if (role.string() == "user") {
    chat.add_user_text(text);
  } else if (role.string() == "assistant") {
    chat.add_assistant_text(text);
  } else if (role.string() == "system" || role.string() == "developer") {
    chat.add_instructions(text);
  } else {
    role.reject_as_not("user, assistant, system or developer");
  }
}

void add_input_item(const JsonField& item, ChatBuilder& chat) {
  const std::string type = item.string_or("type", "message");
  if (type == "message") {
    add_message_item(item, chat);
  } else if (type == "reasoning") {
    const std::optional<JsonField> content = item.find("content");
    const std::optional<JsonField> text =
        content && !content->raw().empty() ? content : item.find("summary");
    if (text) chat.add_reasoning(joined_parts(*text));
  } else if (type == "function_call") {
    chat.add_call(item.at("call_id").string(),
                  qualified_name(item.string_or("namespace", ""), item.at("name").string()),
                  item.at("arguments").string());
  } else if (type == "function_call_output") {
    chat.add_result(item.at("call_id").string(), joined_parts(item.at("output")));
  } else {
    item.at("type").reject_as_not("message, reasoning, function_call or function_call_output");
  }
}

// OpenAI's servers run these tools themselves, and agents offer them unasked.
bool is_openai_hosted(std::string_view type) {
  return std::ranges::any_of(std::array{"web_search", "file_search", "code_interpreter",
                                        "image_generation", "tool_search"},
                             [&](const char* start) { return type.starts_with(start); });
}

void add_functions(const JsonField& tools, const jinja::Value& in_order, const std::string& space,
                   ChatBuilder& chat) {
  for (size_t i = 0; i < tools.size(); ++i) {
    const JsonField tool = tools.element(i);
    const std::string& type = tool.at("type").string();
    if (type == "function") {
      if (const auto schema = tool.find("parameters"); schema && !schema->raw().is_object())
        schema->reject_as_not("an object");
      chat.add_tool(qualified_name(space, tool.at("name").string()), tool,
                    in_order.element(i).member("parameters"));
    } else if (type == "namespace" && space.empty()) {
      constexpr size_t kMostNameBytes = 128;  // each of its functions repeats the name
      const JsonField name = tool.at("name");
      if (name.string().empty() || name.string().size() > kMostNameBytes)
        name.reject(fmt::format("must have from 1 to {} bytes", kMostNameBytes));
      add_functions(tool.at("tools"), in_order.element(i).member("tools"), name.string(), chat);
    } else if (!is_openai_hosted(type)) {
      tool.at("type").reject_as_not("function, or a namespace of functions");
    }
  }
}

// Agents name an effort for any model, so it is dropped where the template has no use for it.
void set_effort(const JsonField& body, const ServedModel& model, ChatBuilder& chat) {
  const std::optional<JsonField> reasoning = body.find("reasoning");
  const std::optional<JsonField> effort = reasoning ? reasoning->find("effort") : std::nullopt;
  if (!effort || !model.chat_template) return;
  if (model.chat_template->mentions("reasoning_effort")) {
    chat.set("reasoning_effort", effort->string());
  } else {
    chat.set("enable_thinking", effort->string() != "none");
  }
}

}  // namespace

ChatPrompt read_responses_prompt(const RequestBody& body, const ServedModel& model) {
  const JsonField& fields = body.fields;
  const JsonField input = fields.at("input");
  if (!input.is_string() && !input.is_array()) input.reject_as_not("a string or an array of items");
  ChatBuilder chat(body, input, model);
  if (const auto tools = fields.find("tools"); tools && tools->size() > 0)
    add_functions(*tools, chat.in_order().member("tools"), "", chat);
  if (const auto choice = fields.find("tool_choice")) {
    if (choice->raw().is_object() && choice->string_or("type", "") == "function") {
      chat.force_call(
          qualified_name(choice->string_or("namespace", ""), choice->at("name").string()));
    } else {
      chat.set("tool_choice", choice->raw());
    }
  }
  chat.set("parallel_tool_calls", fields.boolean_or("parallel_tool_calls", true));
  set_effort(fields, model, chat);
  chat.add_instructions(fields.string_or("instructions", ""));
  for (size_t i = 0; body.earlier_items && i < body.earlier_items->size(); ++i)
    add_input_item(body.earlier_items->element(i), chat);
  if (input.is_string()) chat.add_user_text(input.string());
  for (size_t i = 0; input.is_array() && i < input.size(); ++i)
    add_input_item(input.element(i), chat);
  return chat.render();
}

}  // namespace sfi
