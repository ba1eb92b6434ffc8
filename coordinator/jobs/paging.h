// OpenAI's way to list objects, a page at a time.
#pragma once

#include "common/json.h"
#include "coordinator/http/http.h"

namespace sfi {

// Reads the query's `limit`.
int64_t read_page_limit(const HttpRequest& request, int64_t usual, int64_t most);

// `found` holds one more than `limit` if there is another page. Each has an `id`.
HttpResponse page_response(std::vector<Json> found, int64_t limit);

}  // namespace sfi
