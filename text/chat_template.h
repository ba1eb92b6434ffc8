// From a conversation to a prompt, as `apply_chat_template` of transformers makes it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/template.h"
#include "text/jinja/value.h"
#include "text/quoted_text.h"
#include "text/tokenizer_config.h"

namespace sfi {

inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
// Where the multimodal checkpoints of transformers 4 keep it, as a `chat_template` member.
inline constexpr const char* kProcessorTemplateFile = "chat_template.json";
// Of the named templates, a request can select only these two.
inline constexpr const char* kDefaultTemplateFile = "additional_chat_templates/default.jinja";
inline constexpr const char* kToolUseTemplateFile = "additional_chat_templates/tool_use.jinja";

struct Conversation {
  jinja::Value messages;
  jinja::Value tools = jinja::Value::none();
  bool add_generation_prompt = true;
  // Further variables. A later duplicate wins; they cannot replace `messages` or `tools`.
  jinja::Value::Items variables;
};

// Immutable, so safe to share between threads.
class ChatTemplate {
 public:
  // Parses `replacement` if given, else the checkpoint's template. Empty if there is neither. A
  // template with an unsupported construct is refused, with the construct's name and line.
  static std::optional<ChatTemplate> load(
      const std::filesystem::path& folder,
      const std::optional<std::string>& replacement = std::nullopt);

  // Any failure is an InputError with the field "messages".
  QuotedText render(const Conversation& conversation) const;

  // Whether the source of the default or the tool-use template contains `text`.
  bool mentions(std::string_view text) const;
  // The sources of both templates, concatenated.
  std::string sources() const {
    return (default_ ? default_->source : "") + (tool_use_ ? tool_use_->source : "");
  }

 private:
  struct Variant {
    std::string source;
    jinja::Template parsed;
  };

  ChatTemplate() = default;

  static Variant parse(std::string_view source, const std::string& origin);
  void read_variants(const jinja::Value& setting, const std::string& origin);

  std::optional<Variant> default_, tool_use_;
  jinja::Value::Items special_tokens_;  // bos_token and so on
};

}  // namespace sfi
