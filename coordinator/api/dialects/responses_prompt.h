#pragma once

#include "coordinator/api/dialects/chat_prompt.h"

namespace sfi {

// The name by which the model knows a function of a namespace.
inline std::string qualified_name(const std::string& space, const std::string& function) {
  return space.empty() ? function : space + "." + function;
}

// Puts the instructions, input and tools of a body in OpenAI's Responses protocol through the
// model's template.
ChatPrompt read_responses_prompt(const RequestBody& body, const ServedModel& model);

// A response that has no output yet, as JSON.
std::string describe_unfinished_response(const Request& request);

}  // namespace sfi
