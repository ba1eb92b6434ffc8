// Converts the ranks' trace events to rank 0's clock, and writes them to a file or keeps them.
#pragma once

#include <memory>

#include "coordinator/engine/trace_file.h"
#include "worker/plan.h"

namespace sfi {

using RankEvents = std::vector<std::vector<TraceEvent>>;

class Tracer {
 public:
  // `file` may be null.
  Tracer(int num_ranks, std::shared_ptr<TraceFile> file)
      : offsets_(num_ranks), file_(std::move(file)) {}

  bool is_on() const { return kept_ || (file_ && file_->is_open()); }
  void start_keeping() { kept_.emplace(offsets_.size()); }
  RankEvents stop_keeping() { return std::exchange(kept_, std::nullopt).value_or(RankEvents()); }

  // A rank's round must lie between sending its plan and receiving its report. The clock offset
  // changes just enough to make that true, so it stays 0 on one host, and is otherwise right to
  // within a message's latency.
  void add(int rank, Report& report, Clock::time_point sent_at, Clock::time_point heard_at) {
    Clock::duration& offset = offsets_[rank];
    offset = std::max(std::min(offset, heard_at - report.ended_at), sent_at - report.began_at);
    for (TraceEvent& event : report.events) {
      event.start += offset;
      event.end += offset;
      if (kept_) (*kept_)[rank].push_back(event);
    }
    if (file_) file_->add(rank, report.events);
  }

 private:
  std::vector<Clock::duration> offsets_;
  std::shared_ptr<TraceFile> file_;
  std::optional<RankEvents> kept_;
};

}  // namespace sfi
