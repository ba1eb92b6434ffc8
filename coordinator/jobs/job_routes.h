#pragma once

#include "coordinator/api/api.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// The arguments must outlive the routes.
std::vector<ApiRoute> job_routes(Jobs& jobs, const ServedModel& model);

}  // namespace sfi
