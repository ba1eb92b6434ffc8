#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "documents/document.h"
#include "model/checkpoint.h"
#include "text/chat_template.h"
#include "worker/plan.h"

namespace sfi {

struct RequestLimits {
  JsonLimits json;
  int64_t max_choices = 256;  // `n` times the prompts
  int64_t max_stops = 64;
  int64_t max_messages = 32768;
  int64_t max_grammar_seconds = 10;
  int64_t max_convert_seconds = kDefaultConvertSeconds;
  int64_t max_reply_bytes = 512 * kMiB;  // for a reply that is not streamed
};

// A checkpoint as clients see it, with the server's defaults.
struct ServedModel {
  std::string name;
  const Checkpoint& checkpoint;
  SfiOptions options;
  int64_t max_context = 0;
  RequestLimits limits;
  std::optional<ChatTemplate> chat_template;
  jinja::Value::Items template_variables;

  const Tokenizer& tokenizer() const { return checkpoint.tokenizer(); }

  // The sampling settings of the checkpoint's generation config, with a fresh random seed.
  SequenceSettings default_settings() const;

  // Tokenizes a prompt, or stops early and throws InputError if it is far longer than the context.
  std::vector<Token> encode_prompt(std::string_view text, EncodeOptions encoding) const;
};

}  // namespace sfi
