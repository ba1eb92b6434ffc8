// The lines of OpenAI's batch files.
#pragma once

#include <vector>

#include "common/json.h"
#include "common/sha256.h"
#include "coordinator/http/http.h"

namespace sfi {

struct BatchLine {
  std::string custom_id;
  std::string_view text;  // JSON
  Digest digest;          // of what it asks, however that is spaced
};

// Lines whose prompts start alike become neighbours; the order is otherwise the file's. Refuses, by
// its number, a line that is not JSON or has no `custom_id` of its own. `name` is for messages.
std::vector<BatchLine> split_batch(std::string_view file, const std::string& name,
                                   const JsonLimits& limits, size_t most_lines = SIZE_MAX);

inline constexpr std::string_view kResultStart = R"({"id":"batch_req_)";
// A line of results, with its line break. `more` is further members, each after a comma.
std::string batch_result(const std::string& custom_id, const HttpResponse& response,
                         std::string_view more = {});

}  // namespace sfi
