#pragma once

#include "coordinator/api/request.h"

namespace sfi {

struct ChatPrompt {
  QuotedText rendered;
  OutputFormat output;
  std::vector<Token> barred;  // tokens that the model must not generate

  // Adds no special tokens, since the template writes any BOS. The result refers to `rendered`.
  EncodeOptions encoding() const {
    return {.add_special_tokens = false, .quoted = rendered.quoted};
  }
};

// Tokenizes `prompt` into `request`, with what it says of the output.
void set_chat_prompt(ChatPrompt prompt, const ServedModel& model, Request& request);

// Puts a body's messages and tools through the model's template.
ChatPrompt read_chat_prompt(const RequestBody& body, const ServedModel& model);

// The tokens of a conversation of one message from the user, with reasoning turned off.
std::vector<Token> single_turn_prompt(const ServedModel& model, const std::string& message);

}  // namespace sfi
