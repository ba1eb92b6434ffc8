#pragma once

#include "coordinator/api/serving.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// The arguments must outlive the routes.
std::vector<ApiRoute> job_routes(const Serving& serving, Jobs& jobs);

}  // namespace sfi
