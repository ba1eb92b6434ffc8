#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"
#include "text/chat_template.h"
#include "worker/plan.h"

namespace sfi {

struct RequestLimits {
  JsonLimits json;
  int64_t max_choices = 256;  // `n` times the prompts
  int64_t max_stops = 64;
  int64_t max_messages = 32768;
  int64_t max_reply_bytes = 512 * kMiB;  // of one that does not stream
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

  // With the checkpoint's suggestions and a fresh seed.
  SequenceSettings default_settings() const;

  // Refuses, without reading to its end, a text far past the context.
  std::vector<Token> encode_prompt(std::string_view text, EncodeOptions encoding) const;
};

}  // namespace sfi
