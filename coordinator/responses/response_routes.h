#pragma once

#include "coordinator/api/routes/routes.h"
#include "coordinator/responses/stored_responses.h"

namespace sfi {

// /v1/responses and the routes under it. The arguments must outlive them.
std::vector<ApiRoute> response_routes(const Serving& serving, Jobs& jobs, StoredResponses& stored);

}  // namespace sfi
