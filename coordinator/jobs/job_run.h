#pragma once

#include <map>
#include <mutex>

#include "coordinator/jobs/job.h"

namespace sfi {

// What one run of a job has produced so far, in memory. Safe from any thread.
class JobRun : public AnswerSink {
 public:
  // `on_ended` is called on the engine's thread.
  JobRun(JobSummary job, std::function<void()> on_ended);

  // As running, even once it has an ending: a job ends when that is on the disk.
  JobSummary summary() const;
  std::optional<Ending> ending() const;
  // Why it failed.
  std::string failure() const;
  // All text so far is in the events that `reader` gets.
  void read(const std::function<void(const JobEvents&)>& reader);
  // Once it has completed, and from one thread at a time. The first call may take seconds.
  const std::string& result();

  void on_progress(const Answer& answer) override;
  bool on_delta(const Answer& answer, int64_t index, const Delta& delta) override;
  void on_end(const Answer& answer) override;

 private:
  // These two need the mutex.
  void add_event(int64_t index, const Delta& delta, std::span<const int64_t> slow_at);
  void flush();

  mutable std::mutex mutex_;
  std::function<void()> on_ended_;
  JobSummary job_;
  JobEvents events_;
  // By choice. Text waits here until someone reads, since an event for each token would take many
  // times the memory of the answer.
  std::map<int64_t, Delta> unread_;
  std::shared_ptr<const Answer> answer_;  // from its end until `result_` is made
  std::string result_;
  std::optional<Ending> ending_;
  std::string failure_;
  size_t num_slow_told_ = 0;  // on the engine's thread
};

}  // namespace sfi
