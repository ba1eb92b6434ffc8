#include "coordinator/jobs/job_follower.h"

#include <charconv>
#include <nlohmann/json.hpp>

namespace sfi {

JobFollower::JobFollower(std::shared_ptr<HttpReply> reply, std::string_view last_event_id)
    : reply_(std::move(reply)) {
  if (!last_event_id.empty()) {
    num_sent_ = SIZE_MAX;  // an id that is not ours restarts
    const size_t dash = std::min(last_event_id.find('-'), last_event_id.size() - 1);
    run_ = last_event_id.substr(0, dash);
    const std::string count(last_event_id.substr(dash + 1));
    std::from_chars(count.data(), count.data() + count.size(), num_sent_);
  }
  reply_->begin_stream(event_stream_head());
  reply_->on_abandoned([has_left = has_left_] { *has_left = true; });
}

void JobFollower::send(std::string_view event, std::string_view data) {
  const bool moves = event == "text" || event == "restart";
  const std::string id = moves ? fmt::format("id: {}-{}\n", run_, num_sent_) : "";
  reply_->write(fmt::format("event: {}\n{}data: {}\n\n", event, id, data));
}

bool JobFollower::wants_progress() const {
  return !progress_sent_at_ || seconds_since(*progress_sent_at_) >= 0.5;
}

void JobFollower::send_progress(const JobSummary& job) {
  Json event = job.progress_json();
  event["status"] = name_of(job.status);
  if (!job.error.empty()) event["held"] = job.error;
  send("progress", dump_json(event));
  progress_sent_at_ = Clock::now();
}

void JobFollower::send_text(const JobEvents& events) {
  const std::string_view lines = events.lines;
  if (events.run != run_ ||
      (!bytes_sent_ && std::cmp_greater(num_sent_, std::ranges::count(lines, '\n')))) {
    run_ = events.run;
    bytes_sent_ = 0;
    if (std::exchange(num_sent_, 0) > 0) send("restart", "{}");
  }
  // A client that resumes has the first `num_sent_` lines already.
  size_t num_skipped = bytes_sent_ ? 0 : num_sent_;
  for (size_t begin = bytes_sent_.value_or(0), end = 0; begin < lines.size(); begin = end + 1) {
    end = std::min(lines.find('\n', begin), lines.size());
    if (num_skipped > 0) {
      --num_skipped;
    } else {
      ++num_sent_;
      send("text", lines.substr(begin, end - begin));
    }
  }
  bytes_sent_ = lines.size();
}

void JobFollower::end(std::string_view event, std::string_view data) {
  send(event, data);
  reply_->end_stream();
  *has_left_ = true;
}

}  // namespace sfi
