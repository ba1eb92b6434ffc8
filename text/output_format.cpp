#include "text/output_format.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

// By the enums' values.
constexpr std::array kReasoningNames{"none", "may_open", "open", "channels"};
constexpr std::array kToolFormatNames{"none", "tagged", "bare",     "listed",
                                      "xml",  "named",  "addressed"};
constexpr std::array kValueKindNames{"text", "text_or_null", "json"};
constexpr std::array kRuleKindNames{"schema", "regex", "choices", "ebnf", "lark"};

const char* name_in(std::span<const char* const> names, auto value) {
  return names[static_cast<size_t>(value)];
}

template <typename Enum>
Enum read_enum(const JsonField& field, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), field.string());
  if (found == names.end())
    field.reject("is not known to this version: upgrade sfi, or submit the job again");
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

Json OutputFormat::to_json() const {
  Json fields = {{"reasoning", name_in(kReasoningNames, reasoning)},
                 {"tool_format", name_in(kToolFormatNames, tools)},
                 {"tool_names", tool_names},
                 {"single_call", single_call}};
  for (const auto& [tool, kinds] : value_kinds) {
    for (const auto& [name, kind] : kinds)
      fields["value_kinds"][tool][name] = name_in(kValueKindNames, kind);
  }
  if (content) {
    fields["content_rule"] = {{"kind", name_in(kRuleKindNames, content->kind)},
                              {"text", content->text},
                              {"field", content->field}};
  }
  if (!tool_schemas.empty())
    fields.update({{"tool_schemas", tool_schemas}, {"must_call", must_call}});
  if (must_not_call) fields["must_not_call"] = true;
  return fields;
}

OutputFormat OutputFormat::from_json(const JsonField& fields) {
  OutputFormat format{.reasoning = read_enum<Reasoning>(fields.at("reasoning"), kReasoningNames),
                      .tools = read_enum<ToolFormat>(fields.at("tool_format"), kToolFormatNames),
                      .single_call = fields.at("single_call").boolean(),
                      .must_call = fields.boolean_or("must_call", false),
                      .must_not_call = fields.boolean_or("must_not_call", false)};
  for (const JsonField& name : fields.at("tool_names").elements())
    format.tool_names.push_back(name.string());
  if (const auto kinds = fields.find("value_kinds")) {
    for (const std::string& tool : kinds->keys()) {
      for (const std::string& name : kinds->at(tool).keys()) {
        format.value_kinds[tool][name] =
            read_enum<ValueKind>(kinds->at(tool).at(name), kValueKindNames);
      }
    }
  }
  if (const auto rule = fields.find("content_rule")) {
    format.content = {read_enum<ContentRule::Kind>(rule->at("kind"), kRuleKindNames),
                      rule->at("text").string(), rule->at("field").string()};
  }
  if (const auto schemas = fields.find("tool_schemas")) {
    for (const std::string& tool : schemas->keys())
      format.tool_schemas[tool] = schemas->at(tool).string();
  }
  return format;
}

bool has_channels(const Tokenizer& tokenizer) {
  return tokenizer.find_added(kChannelTag).has_value();
}

std::string_view output_bytes(const Tokenizer& tokenizer, Token token) {
  constexpr std::array kTags{kThinkOpening, kThinkClosing, kCallOpening, kCallClosing,
                             kArgumentsOpening};
  constexpr std::array kChannelTags{kHeaderOpening, kChannelTag, kTypeTag, kBodyOpening,
                                    kBodyClosing};
  const std::string_view bytes = tokenizer.bytes(token);
  if (bytes == kCallListOpening) return kCallOpening;
  if (!tokenizer.is_special(token) || std::ranges::count(kTags, bytes) > 0) return bytes;
  if (std::ranges::count(kChannelTags, bytes) > 0 && has_channels(tokenizer)) return bytes;
  if (bytes == kMistralCallOpening) return kCallOpening;
  if (bytes == kMistralThinkOpening) return kThinkOpening;
  return bytes == kMistralThinkClosing ? kThinkClosing : "";
}

}  // namespace sfi
