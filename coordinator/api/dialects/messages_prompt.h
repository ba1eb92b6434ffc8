#pragma once

#include "coordinator/api/dialects/chat_prompt.h"

namespace sfi {

// Puts the system prompt, messages and tools of a body in Anthropic's protocol through the model's
// template.
ChatPrompt read_messages_prompt(const RequestBody& body, const ServedModel& model);

}  // namespace sfi
