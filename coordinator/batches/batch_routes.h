#pragma once

#include "coordinator/api/api.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// /v1/files, /v1/batches and the routes under them. The arguments must outlive them.
std::vector<ApiRoute> batch_routes(Jobs& jobs, const ServedModel& model);

}  // namespace sfi
