#include "coordinator/jobs/paging.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "coordinator/http/api_error.h"

namespace sfi {

int64_t read_page_limit(const HttpRequest& request, int64_t usual, int64_t most) {
  const std::optional<std::string> given = request.parameter("limit");
  if (!given) return usual;
  const char* end = given->data() + given->size();
  int64_t limit = 0;
  if (std::from_chars(given->data(), end, limit).ptr != end || limit < 1 || limit > most)
    throw InputError(fmt::format("'limit' must be an integer from 1 to {}", most), "limit");
  return limit;
}

HttpResponse page_response(std::vector<Json> found, int64_t limit) {
  const bool has_more = std::ssize(found) > limit;
  if (has_more) found.pop_back();
  return json_response({{"object", "list"},
                        {"data", found},
                        {"has_more", has_more},
                        {"first_id", found.empty() ? Json() : found.front().at("id")},
                        {"last_id", found.empty() ? Json() : found.back().at("id")}});
}

}  // namespace sfi
