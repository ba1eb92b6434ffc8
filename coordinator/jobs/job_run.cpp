#include "coordinator/jobs/job_run.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "coordinator/api/dialects/openai.h"

namespace sfi {

JobRun::JobRun(JobSummary job, std::function<void()> on_ended)
    : on_ended_(std::move(on_ended)), job_(std::move(job)), events_{.run = new_id("")} {
  job_.status = JobStatus::running;
}

JobSummary JobRun::summary() const {
  const std::lock_guard lock(mutex_);
  return job_;
}

std::optional<Ending> JobRun::ending() const {
  const std::lock_guard lock(mutex_);
  return ending_;
}

std::string JobRun::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

// Once it has ended, nothing changes the events, and a slow reader need not hold the others up.
void JobRun::read(const std::function<void(const JobEvents&)>& reader) {
  std::unique_lock lock(mutex_);
  flush();
  if (ending_) lock.unlock();
  reader(events_);
}

const std::string& JobRun::result() {
  if (answer_) result_ = answer_->result();
  answer_.reset();
  return result_;
}

void JobRun::add_event(int64_t index, const Delta& delta, std::span<const int64_t> slow_at) {
  Json event = {{"index", index}, {"text", delta.text}};
  add_chat_parts(delta, true, event);
  event.erase("reasoning_content");
  for (const int64_t at : slow_at) event["slow_at"].push_back(at);
  events_.lines.append(dump_json(event)).append("\n");
}

void JobRun::flush() {
  for (; !unread_.empty(); unread_.erase(unread_.begin()))
    add_event(unread_.begin()->first, unread_.begin()->second, {});
}

void JobRun::on_progress(const Answer& answer) {
  const std::lock_guard lock(mutex_);
  job_.progress = answer.progress();
}

// A slow step's text gets an event of its own, so that a client can mark it.
bool JobRun::on_delta(const Answer& answer, int64_t index, const Delta& delta) {
  if (!delta.has_text()) return true;
  const std::span<const int64_t> slow_at = answer.details().slow_at();
  const std::lock_guard lock(mutex_);
  if (index > 0 || num_slow_told_ == slow_at.size()) {
    unread_[index].append({delta.text, delta.reasoning, delta.calls});
    return true;
  }
  if (const auto earlier = unread_.extract(0)) add_event(0, earlier.mapped(), {});
  add_event(0, delta, slow_at.subspan(std::exchange(num_slow_told_, slow_at.size())));
  return true;
}

void JobRun::on_end(const Answer& answer) {
  answer.log(summary().id);
  {
    const std::lock_guard lock(mutex_);
    job_.progress = answer.progress();
    answer_ = answer.shared_from_this();
    ending_ = answer.outcome().ending;
    failure_ = answer.outcome().error;
    answer_pages_ = answer.outcome().answer_pages;
  }
  on_ended_();
}

}  // namespace sfi
