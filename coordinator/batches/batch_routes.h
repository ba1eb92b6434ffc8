#pragma once

#include "coordinator/api/api.h"
#include "coordinator/api/file_parts.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// /v1/files, /v1/batches and the routes under them. The arguments must outlive them.
std::vector<ApiRoute> batch_routes(Jobs& jobs, const ServedModel& model);

// Throws InputError unless the file is the tenant's.
NamedFile find_upload(Jobs& jobs, const std::string& id, const Tenant& tenant);

}  // namespace sfi
