#pragma once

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
  void read(const std::function<void(const JobEvents&)>& reader) const;
  // Once it has completed. It may take seconds.
  std::string result() const { return answer_->result(); }

  void on_progress(const Answer& answer) override;
  bool on_delta(const Answer& answer, int64_t index, const Delta& delta) override;
  void on_end(const Answer& answer) override;

 private:
  mutable std::mutex mutex_;
  std::function<void()> on_ended_;
  JobSummary job_;
  JobEvents events_;
  std::shared_ptr<const Answer> answer_;  // once it has ended
  std::optional<Ending> ending_;
  std::string failure_;
  size_t num_slow_told_ = 0;  // on the engine's thread
};

}  // namespace sfi
