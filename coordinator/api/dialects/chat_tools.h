#pragma once

#include "coordinator/api/dialects/chat_prompt.h"

namespace sfi {

// The form in which the template asks for tool calls.
ToolFormat tool_format_of(const ChatTemplate& chat_template);

// Reads a chat's `tools`, `tool_choice` and `parallel_tool_calls` into `prompt`. Returns the tools
// for the template, or none.
jinja::Value read_tools(const RequestBody& body, const ServedModel& model, ChatPrompt& prompt);

}  // namespace sfi
