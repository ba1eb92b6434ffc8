#pragma once

#include "coordinator/api/request.h"

namespace sfi {

// Reads what a request's content must match, under the field names of OpenAI, Anthropic or vLLM,
// into `output`. Refuses two such fields, and more text than a grammar may have.
void read_content_rule(const RequestBody& body, OutputFormat& output);

}  // namespace sfi
