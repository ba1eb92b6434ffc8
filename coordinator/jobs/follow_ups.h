// Jobs that go on with the conversation of an earlier one. `line` is a job as it was posted, and
// `text` is the same line with its keys in order.
#pragma once

#include "coordinator/jobs/jobs.h"

namespace sfi {

// If the line has a `previous_job_id`, puts that job's conversation and answer before its own, and
// returns the line's new text. Throws InputError.
std::optional<std::string> add_earlier_turns(Json& line, std::string_view text,
                                             const Tenant& tenant, Jobs& jobs);

// Makes `origin` store the line's conversation with its job, unless the store is half full.
void keep_conversation(const JsonField& line, std::string_view text, Jobs& jobs, JobOrigin& origin);

}  // namespace sfi
