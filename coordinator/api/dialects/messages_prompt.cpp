#include "coordinator/api/dialects/messages_prompt.h"

#include "coordinator/api/dialects/chat_builder.h"

namespace sfi {
namespace {

// The text of a block that the user or a tool gave.
std::string block_text(const JsonField& block);

std::string joined_blocks(const JsonField& content) {
  if (content.is_string()) return content.string();
  std::string text;
  for (size_t i = 0; i < content.size(); ++i)
    text.append(i > 0 ? "\n" : "").append(block_text(content.element(i)));
  return text;
}

std::string block_text(const JsonField& block) {
  const JsonField type = block.at("type");
  if (type.string() == "text") return block.at("text").string();
  if (type.string() == "tool_reference") return block.at("tool_name").string();
  if (type.string() != "document")
    type.reject_as_not("text or document, which are all that the model reads");
  const JsonField source = block.at("source");
  const std::string& kind = source.at("type").string();
  if (kind != "text" && kind != "content")
    source.at("type").reject_as_not("text, content, base64 or file");
  std::string text;
  for (const char* key : {"title", "context"}) {
    if (const auto line = block.find(key)) text += line->string() + "\n";
  }
  return text + (kind == "text" ? source.at("data").string() : joined_blocks(source.at("content")));
}

// Claude Code starts with a line for its own bookkeeping, which differs between conversations. In
// the prompt it would keep them from sharing any page.
void add_system_blocks(const JsonField& system, ChatBuilder& chat) {
  const auto add = [&](const std::string& text) {
    if (!text.starts_with("x-anthropic-billing-header:")) {
      chat.add_instructions(text);
    } else if (const size_t end = text.find('\n'); end != std::string::npos) {
      chat.add_instructions(text.substr(end + 1));
    }
  };
  if (system.is_string()) {
    add(system.string());
    return;
  }
  for (size_t i = 0; i < system.size(); ++i) add(block_text(system.element(i)));
}

// Results come first, since templates expect them right after their calls.
void add_user_blocks(const JsonField& content, ChatBuilder& chat) {
  if (content.size() == 0) content.reject("is empty: give at least one block");
  for (const bool of_results : {true, false}) {
    for (size_t i = 0; i < content.size(); ++i) {
      const JsonField block = content.element(i);
      if ((block.at("type").string() == "tool_result") != of_results) continue;
      if (!of_results) {
        chat.add_user_text(block_text(block));
        continue;
      }
      const std::optional<JsonField> result = block.find("content");
      chat.add_result(block.at("tool_use_id").string(),
                      (block.boolean_or("is_error", false) ? "Error: " : "") +
                          (result ? joined_blocks(*result) : ""));
    }
  }
}

void add_assistant_blocks(const JsonField& content, size_t message_index, ChatBuilder& chat) {
  for (size_t i = 0; i < content.size(); ++i) {
    const JsonField block = content.element(i);
    const std::string& type = block.at("type").string();
    if (type == "text") {
      chat.add_assistant_text(block.at("text").string());
    } else if (type == "thinking") {
      chat.add_reasoning(block.at("thinking").string());
    } else if (type == "tool_use") {
      if (!block.at("input").raw().is_object()) block.at("input").reject_as_not("an object");
      const jinja::Value message = chat.in_order().member("messages").element(message_index);
      chat.add_call(block.at("id").string(), block.at("name").string(),
                    message.member("content").element(i).member("input").to_json());
    } else if (type != "redacted_thinking") {
      block.at("type").reject_as_not("text, thinking or tool_use");
    }
  }
}

void add_turn(const JsonField& message, size_t index, ChatBuilder& chat) {
  const JsonField role = message.at("role"), content = message.at("content");
  if (!content.is_string() && !content.is_array())
    content.reject_as_not("a string or an array of blocks");
  if (role.string() == "user") {
    content.is_string() ? chat.add_user_text(content.string()) : add_user_blocks(content, chat);
  } else if (role.string() == "assistant") {
    content.is_string() ? chat.add_assistant_text(content.string())
                        : add_assistant_blocks(content, index, chat);
  } else if (role.string() == "system") {
    add_system_blocks(content, chat);
  } else {
    role.reject_as_not("user, assistant or system");
  }
}

// Anthropic's servers run these tools themselves, and agents offer them unasked.
bool is_anthropic_hosted(std::string_view type) {
  return std::ranges::any_of(
      std::array{"web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_"},
      [&](const char* start) { return type.starts_with(start); });
}

void add_message_tools(const JsonField& body, ChatBuilder& chat) {
  const std::optional<JsonField> tools = body.find("tools");
  for (size_t i = 0; tools && i < tools->size(); ++i) {
    const JsonField tool = tools->element(i);
    const std::string type = tool.string_or("type", "custom");
    if (is_anthropic_hosted(type)) continue;
    if (type != "custom") tool.at("type").reject_as_not("custom, with an 'input_schema'");
    if (const JsonField schema = tool.at("input_schema"); !schema.raw().is_object())
      schema.reject_as_not("an object");
    chat.add_tool(tool.at("name").string(), tool,
                  chat.in_order().member("tools").element(i).member("input_schema"));
  }
  const std::optional<JsonField> choice = body.find("tool_choice");
  if (!choice) return;
  const JsonField type = choice->at("type");
  if (type.string() == "tool") {
    chat.force_call(choice->at("name").string());
  } else if (type.string() == "auto" || type.string() == "none" || type.string() == "any") {
    chat.set("tool_choice", type.string() == "any" ? "required" : type.string());
  } else {
    type.reject_as_not("auto, none, any or tool");
  }
  chat.set("parallel_tool_calls", !choice->boolean_or("disable_parallel_tool_use", false));
}

// In this protocol a model thinks only when it is asked to.
void set_thinking(const JsonField& body, const ServedModel& model, ChatBuilder& chat) {
  const std::optional<JsonField> thinking = body.find("thinking");
  chat.set("enable_thinking", thinking && thinking->at("type").string() != "disabled");
  const std::optional<JsonField> output = body.find("output_config");
  const std::optional<JsonField> effort = output ? output->find("effort") : std::nullopt;
  if (effort && model.chat_template && model.chat_template->mentions("reasoning_effort"))
    chat.set("reasoning_effort", effort->string());
}

}  // namespace

ChatPrompt read_messages_prompt(const RequestBody& body, const ServedModel& model) {
  const JsonField messages = body.fields.at("messages");
  if (messages.size() == 0) messages.reject("is empty: give at least one message");
  ChatBuilder chat(body, messages, model);
  add_message_tools(body.fields, chat);
  set_thinking(body.fields, model, chat);
  if (const auto system = body.fields.find("system")) add_system_blocks(*system, chat);
  for (size_t i = 0; i < messages.size(); ++i) add_turn(messages.element(i), i, chat);
  chat.set("continue_final_message", chat.ends_in_assistant_text());
  return chat.render();
}

}  // namespace sfi
