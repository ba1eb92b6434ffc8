// What a model's output is made of: what its parser looks for, and what its grammar allows.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace sfi {

inline constexpr std::string_view kThinkOpening = "<think>", kThinkClosing = "</think>";
inline constexpr std::string_view kCallOpening = "<tool_call>", kCallClosing = "</tool_call>";
// Granite 3's control token before a list of calls. It reads as kCallOpening.
inline constexpr std::string_view kCallListOpening = "<|tool_call|>";
// Mistral's control tokens. The first three read as the tags above.
inline constexpr std::string_view kMistralCallOpening = "[TOOL_CALLS]";
inline constexpr std::string_view kMistralThinkOpening = "[THINK]",
                                  kMistralThinkClosing = "[/THINK]";
inline constexpr std::string_view kArgumentsOpening = "[ARGS]";
inline constexpr std::string_view kFunctionOpening = "<function=", kFunctionClosing = "</function>";
inline constexpr std::string_view kValueOpening = "<parameter=", kValueClosing = "</parameter>";
// gpt-oss's control tokens. It writes messages: each has a header that names its channel and any
// tool that it is for, then kBodyOpening, the body, and kBodyClosing or an end token.
inline constexpr std::string_view kHeaderOpening = "<|start|>", kChannelTag = "<|channel|>";
inline constexpr std::string_view kTypeTag = "<|constrain|>";
inline constexpr std::string_view kBodyOpening = "<|message|>", kBodyClosing = "<|end|>";

// Whether the prompt ends inside a reasoning block (`open`), or the model may start one. With
// `channels`, it ends inside the header of one of gpt-oss's messages.
enum class Reasoning : uint8_t { none, may_open, open, channels };

enum class ToolFormat : uint8_t {
  none,
  tagged,     // Qwen's, Granite 4's and SmolLM3's: JSON between <tool_call> tags
  bare,       // Llama 3's: the whole message is JSON
  listed,     // Granite 3's and Mistral Nemo's: a JSON list after one tag
  xml,        // Qwen3-Coder's and Qwen3.5's: a tag for the function, and one for each value
  named,      // Ministral 3's: a tag, the name, kArgumentsOpening, and then JSON
  addressed,  // gpt-oss's: a message of JSON, whose header names the tool
};

// How the text of a value in an XML call is read. With `json`, text that is not JSON is a string.
enum class ValueKind : uint8_t { text, text_or_null, json };
using ValueKinds = std::map<std::string, ValueKind>;  // by parameter

// What the content must match.
struct ContentRule {
  enum class Kind : uint8_t { schema, regex, choices, ebnf, lark };

  Kind kind = Kind::schema;
  std::string text;   // JSON for a schema or choices
  std::string field;  // of the request, for errors
};

struct OutputFormat {
  Reasoning reasoning = Reasoning::none;
  ToolFormat tools = ToolFormat::none;
  std::vector<std::string> tool_names;
  bool single_call = false;
  std::map<std::string, ValueKinds> value_kinds;  // by tool, for XML calls

  std::optional<ContentRule> content;
  std::map<std::string, std::string> tool_schemas;  // of the tools whose arguments are enforced
  bool must_call = false;
  bool must_not_call = false;  // for channels, where no one token starts a call

  bool has_grammar() const { return content || !tool_schemas.empty() || must_not_call; }
  // The request's field that errors about the whole grammar name.
  std::string grammar_field() const { return content ? content->field : "tools"; }
  bool has_call_tags() const { return tools != ToolFormat::none && tools != ToolFormat::bare; }

  // The members of a stored job's settings: see docs/formats.md.
  Json to_json() const;
  static OutputFormat from_json(const JsonField& fields);
};

bool has_channels(const Tokenizer& tokenizer);

// A token's part in the output. A control token has none, unless it is one of the tags above.
std::string_view output_bytes(const Tokenizer& tokenizer, Token token);

}  // namespace sfi
