#pragma once

#include "coordinator/api/serving.h"
#include "coordinator/batches/batch_table.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// Turns the lines of stored batches into jobs, on its own thread, and ends each batch when its jobs
// have ended. A batch has only a few unfinished jobs at a time, so other jobs get their turn.
class BatchRunner {
 public:
  // The arguments must outlive it.
  BatchRunner(Jobs& jobs, const Serving& serving) : jobs_(jobs), serving_(serving) {}

 private:
  void run(const std::stop_token& stop);
  // Returns whether there is more to do at once.
  bool advance(const OpenBatch& batch, const std::stop_token& stop);
  void start_line(const OpenBatch& batch, bool is_idle, const std::stop_token& stop);

  Jobs& jobs_;
  const Serving& serving_;
  std::string last_warning_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace sfi
