#pragma once

#include <atomic>

#include "coordinator/http/http.h"
#include "coordinator/jobs/job.h"

namespace sfi {

// One client's stream of a job's events. An event's id is "RUN-COUNT", where COUNT is the number of
// text events sent so far in that run, so that a client can resume.
class JobFollower {
 public:
  // Begins the stream. `last_event_id` is empty for a new client.
  JobFollower(std::shared_ptr<HttpReply> reply, std::string_view last_event_id);

  bool has_left() const { return *has_left_; }
  bool wants_progress() const;

  void send_progress(const JobSummary& job);
  // Sends the events that the client lacks, after a `restart` if it has text from another run.
  void send_text(const JobEvents& events);
  // Ends the stream with one more event.
  void end(std::string_view event, std::string_view data);

 private:
  void send(std::string_view event, std::string_view data);

  std::shared_ptr<HttpReply> reply_;
  std::shared_ptr<std::atomic<bool>> has_left_ = std::make_shared<std::atomic<bool>>(false);
  std::string run_;
  size_t num_sent_ = 0;
  std::optional<size_t> bytes_sent_;  // offset in the run's lines; empty until `send_text`
  std::optional<Clock::time_point> progress_sent_at_;
};

}  // namespace sfi
