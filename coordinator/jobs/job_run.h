#pragma once

#include <map>
#include <mutex>

#include "coordinator/jobs/job.h"

namespace sfi {

// Holds in memory what one run of a job has produced so far. It is thread-safe, except `result`.
class JobRun : public AnswerSink {
 public:
  // `on_ended` is called on the engine's thread.
  JobRun(JobSummary job, std::function<void()> on_ended);

  // The status stays `running` even after an ending, because a job ends only when that is stored.
  JobSummary summary() const;
  std::optional<Ending> ending() const;
  // The error message, if the run failed.
  std::string failure() const;
  // Calls `reader` with events that hold all text so far.
  void read(const std::function<void(const JobEvents&)>& reader);
  // The JSON result of a completed run. Call it from one thread at a time; it may take seconds.
  const std::string& result();
  const AnswerPages& answer_pages() const { return answer_pages_; }

  void on_progress(const Answer& answer) override;
  bool on_delta(const Answer& answer, int64_t index, const Delta& delta) override;
  void on_end(const Answer& answer) override;

 private:
  // The caller of these two must hold `mutex_`.
  void add_event(int64_t index, const Delta& delta, std::span<const int64_t> slow_at);
  void flush();

  mutable std::mutex mutex_;
  std::function<void()> on_ended_;
  JobSummary job_;
  JobEvents events_;
  // Text that is in no event yet, by choice index. It accumulates until someone reads, because an
  // event for each token would take many times the memory of the answer.
  std::map<int64_t, Delta> unread_;
  std::shared_ptr<const Answer> answer_;  // held from the end until `result_` is built
  std::string result_;
  std::optional<Ending> ending_;
  std::string failure_;
  AnswerPages answer_pages_;
  size_t num_slow_told_ = 0;  // entries of `slow_at` that are in events already
};

}  // namespace sfi
