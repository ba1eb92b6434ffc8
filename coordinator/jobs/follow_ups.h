// Jobs that go on with the conversation of an earlier one. `line` is a job as it was posted.
#pragma once

#include "coordinator/jobs/jobs.h"

namespace sfi {

// If the line has a `previous_job_id`, puts that job's conversation and answer before its own, and
// returns true. Throws InputError.
bool add_earlier_turns(Json& line, const Tenant& tenant, Jobs& jobs);

// Makes `origin` store the line's conversation with its job, unless the store is half full.
void keep_conversation(const JsonField& line, Jobs& jobs, JobOrigin& origin);

}  // namespace sfi
