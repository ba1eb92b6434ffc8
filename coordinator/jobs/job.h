#pragma once

#include <array>
#include <string>

#include "coordinator/api/answers/answer.h"

namespace sfi {

enum class JobStatus : uint8_t { queued, running, completed, failed, cancelled };

inline constexpr std::array<std::string_view, 5> kJobStatusNames{"queued", "running", "completed",
                                                                 "failed", "cancelled"};

inline std::string_view name_of(JobStatus status) {
  return kJobStatusNames.at(static_cast<size_t>(status));
}

// Throws InputError.
JobStatus parse_job_status(std::string_view name);

// What a client is told about a job, apart from its result. Times are Unix seconds.
struct JobSummary {
  std::string id;
  std::string url;
  JobStatus status = JobStatus::queued;
  int64_t created_at = 0;
  int64_t ended_at = 0;
  AnswerProgress progress;
  std::string error;  // why it failed, or why it cannot start
  Tenant tenant{};
  std::string labels;  // a JSON object with any `custom_id` and `metadata`, or empty

  bool has_ended() const { return status != JobStatus::queued && status != JobStatus::running; }
  Json progress_json() const;
  // Both arguments are JSON text, or empty.
  std::string to_text(std::string_view result = {}, std::string_view partial = {}) const;
};

// The text events of one run of a job. A job runs again from the start after an interruption.
struct JobEvents {
  std::string run;    // a random id, new for each run
  std::string lines;  // one JSON event on each line, ending in a line break

  // A JSON array with the `index`, `text` and `reasoning` of each choice that has events.
  std::string joined() const;
};

}  // namespace sfi
