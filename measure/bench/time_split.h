// What one rank did during a stretch of time.
#pragma once

#include <string>

#include "common/json.h"
#include "worker/timeline.h"

namespace sfi {

class TimeSplit {
 public:
  // Times are cut to the stretch. A step is counted if its middle lies inside.
  TimeSplit(std::span<const TraceEvent> events, Clock::time_point start, Clock::time_point end);

  std::string as_text() const;
  Json as_json() const;

 private:
  double seconds(Phase phase) const { return seconds_.at(static_cast<size_t>(phase)); }
  double slow_seconds() const { return seconds(Phase::prefill) + seconds(Phase::slow_step); }
  // They add up to the stretch.
  std::vector<std::pair<std::string, double>> parts() const;

  double total_seconds_;
  std::array<double, kPhaseNames.size()> seconds_{};
  int64_t num_slow_steps_ = 0, num_fast_steps_ = 0, num_pairs_ = 0;
  Traffic sent_;
};

}  // namespace sfi
