// Where a rank's time goes, for traces and for the device's profiler.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "common/clock.h"

namespace sfi {

enum class Phase : uint8_t {
  // Steps. Between them a rank waits for its next plan.
  prefill,  // a slow step with a chunk
  slow_step,
  fast_step,
  // Parts of a slow step, which do not overlap. The rest of the step is matrix products.
  attention,
  streaming,  // waiting for cold pages
  ring,       // includes waiting for slower ranks
  selector,   // includes its exchanges between ranks
  gather,
};

inline constexpr std::array kPhaseNames{"prefill",   "slow step", "fast step", "attention",
                                        "streaming", "ring",      "Selector",  "gather"};

inline const char* name_of(Phase phase) { return kPhaseNames.at(static_cast<size_t>(phase)); }
inline bool is_step(Phase phase) { return phase <= Phase::fast_step; }

struct TraceEvent {
  Phase phase = Phase::slow_step;
  Clock::time_point start, end;
  Traffic sent;
  int64_t num_pairs = 0;  // query-key pairs that this rank attended to, in a slow step
};

class Timeline {
 public:
  Timeline(Device& device, const Communicator& communicator)
      : device_(device), communicator_(communicator) {}

  // While this is set, each phase waits for the device at both ends, so that phases do not overlap.
  bool is_recording = false;

  template <typename Work>
  void run(Phase phase, const Work& work, int64_t num_pairs = 0) {
    if (is_recording) device_.synchronize();
    const Clock::time_point start = Clock::now();
    const Traffic before = communicator_.traffic();
    device_.begin_range(name_of(phase));
    work();
    device_.end_range();
    if (!is_recording) return;
    device_.synchronize();
    events_.push_back({phase, start, Clock::now(), communicator_.traffic() - before, num_pairs});
  }

  std::vector<TraceEvent> take_events() { return std::exchange(events_, {}); }

 private:
  Device& device_;
  const Communicator& communicator_;
  std::vector<TraceEvent> events_;
};

}  // namespace sfi
