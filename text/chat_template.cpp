#include "text/chat_template.h"

#include "common/error.h"
#include "common/files.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;
using jinja::Text;
using jinja::Value;

constexpr int64_t kMaxSettingsBytes = 64 * kMiB;

// Undefined if there is no such file.
Value read_settings(const fs::path& path) {
  if (!fs::exists(path)) return {};
  const std::string text = read_file(path, kMaxSettingsBytes);
  try {
    return Value::from_json(text);
  } catch (const InputError& error) {
    refuse("{}: {}", path.string(), error.what());
  }
}

void add_special_tokens(const Value& settings, Value::Items& tokens) {
  for (const auto& [name, setting] : settings.items()) {
    const Value content = setting.is<Text>() ? setting : setting.member("content");
    if (name.ends_with("_token") && content.is<Text>()) {
      tokens.emplace_back(name, Value::text(std::string(content.as_text().view())));
    }
  }
}

// Gives reasoning both of the names that templates read it by, as transformers does.
Value prepare_message(const Value& message, bool keep_nulls) {
  if (!message.is<jinja::Dict>()) return message;
  Value::Items members = message.items();
  const size_t num_dropped = std::erase_if(members, [&](const auto& item) {
    return !keep_nulls && item.second.template is<jinja::None>();
  });
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const Value reasoning = message.member(name);
    if (reasoning.is<jinja::Undefined>() || reasoning.is<jinja::None>()) continue;
    members.emplace(members.begin(), "thinking", reasoning);
    members.emplace_back("reasoning_content", reasoning);
    return Value::dict(std::move(members));
  }
  return num_dropped == 0 ? message : Value::dict(std::move(members));  // most need no copy
}

Value prepare_messages(const Value& messages, bool keep_nulls) {
  const jinja::List* list = messages.get<jinja::List>();
  if (list == nullptr) return messages;
  std::vector<Value> prepared;
  prepared.reserve(list->size());
  for (const Value& message : *list) prepared.push_back(prepare_message(message, keep_nulls));
  return Value::list(std::move(prepared));
}

bool has_null_content(const Value& messages) {
  if (const jinja::List* list = messages.get<jinja::List>()) {
    for (const Value& message : *list) {
      if (message.member("content").is<jinja::None>()) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder,
                                               const std::optional<std::string>& replacement) try {
  ChatTemplate result;
  const Value config = read_settings(folder / kTokenizerConfigFile);
  const auto from_file = [&](const char* name) -> std::optional<Variant> {
    const fs::path path = folder / name;
    if (!fs::exists(path)) return std::nullopt;
    return parse(read_file(path, jinja::kMaxSourceBytes), path.string());
  };
  if (replacement) {
    result.default_ = parse(*replacement, "the template of --chat-template");
  } else {
    result.default_ = from_file(kDefaultTemplateFile);
    if (!result.default_) result.default_ = from_file(kChatTemplateFile);
    result.tool_use_ = from_file(kToolUseTemplateFile);
  }
  // As in transformers, a template in a file hides all of the config's.
  for (const fs::path& path : {folder / kTokenizerConfigFile, folder / kProcessorTemplateFile}) {
    if (!result.default_ && !result.tool_use_)
      result.read_variants(read_settings(path).member("chat_template"), path.string());
  }
  if (!result.default_ && !result.tool_use_) return std::nullopt;
  add_special_tokens(config, result.special_tokens_);
  add_special_tokens(config.member("extra_special_tokens"), result.special_tokens_);
  // As in transformers, this older file counts only beside a config of its own age.
  if (config.member("added_tokens_decoder").is<jinja::Undefined>()) {
    add_special_tokens(read_settings(folder / kSpecialTokensFile), result.special_tokens_);
  }
  return result;
} catch (const fs::filesystem_error& error) {
  refuse("cannot read {}: {}", error.path1().string(), error.code().message());
}

ChatTemplate::Variant ChatTemplate::parse(std::string_view source, const std::string& origin) try {
  return {std::string(source), jinja::Template(source)};
} catch (const InputError& error) {
  refuse("{}: {}. Pass another template with --chat-template", origin, error.what());
}

void ChatTemplate::read_variants(const Value& setting, const std::string& origin) {
  const auto read = [&](const Value& source) {
    if (!source.is<Text>()) {
      refuse(
          "{}: 'chat_template' must be a string or a list of named templates. Pass a template "
          "with --chat-template",
          origin);
    }
    return parse(source.as_text().view(), origin + ": 'chat_template'");
  };
  if (const jinja::List* list = setting.get<jinja::List>()) {
    for (const Value& entry : *list) {
      const Value name = entry.member("name");
      if (!name.is<Text>()) continue;
      if (name.as_text().view() == "default") default_ = read(entry.member("template"));
      if (name.as_text().view() == "tool_use") tool_use_ = read(entry.member("template"));
    }
  } else if (setting.truthy()) {
    default_ = read(setting);
  }
}

QuotedText ChatTemplate::render(const Conversation& conversation) const {
  const bool has_tools = conversation.tools.is<jinja::List>();
  const std::optional<Variant>& variant = has_tools && tool_use_ ? tool_use_ : default_;
  if (!variant) {
    throw InputError(
        "the model has a chat template only for requests with tools: pass one with --chat-template",
        "messages");
  }
  Value::Items variables = special_tokens_;
  variables.emplace_back("documents", Value::none());
  variables.emplace_back("add_generation_prompt",
                         Value::boolean(conversation.add_generation_prompt));
  variables.insert(variables.end(), conversation.variables.begin(), conversation.variables.end());
  variables.emplace_back("tools", conversation.tools);
  variables.emplace_back("messages", prepare_messages(conversation.messages, false));
  try {
    return variant->parsed.render(variables);
  } catch (const InputError&) {
    if (!has_null_content(conversation.messages)) throw;
  }
  // Transformers drops a message's nulls, but DeepSeek's templates know a tool call by one.
  variables.back().second = prepare_messages(conversation.messages, true);
  return variant->parsed.render(std::move(variables));
}

bool ChatTemplate::mentions(std::string_view text) const {
  const auto holds = [&](const std::optional<Variant>& variant) {
    return variant && variant->source.find(text) != std::string::npos;
  };
  return holds(default_) || holds(tool_use_);
}

}  // namespace sfi
