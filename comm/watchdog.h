#pragma once

#include <optional>

#include "comm/hosts.h"
#include "comm/pulse.h"
#include "common/clock.h"

namespace sfi {

// Decides from heartbeats whether the job has failed, and which rank is at fault. Rank 0 watches
// every rank, and the others watch rank 0. The caller supplies the time and sends the messages.
class Watchdog {
 public:
  Watchdog(int rank, Hosts hosts, Seconds timeout, Clock::time_point now);

  // The interval at which to send heartbeats and to call `verdict`.
  Seconds beat() const;

  void hear(int rank, Clock::time_point now);
  // Records the latest activity of a watched rank, or of this one.
  void note(int rank, Activity activity) { ranks_[rank].activity = activity; }
  // Stops watching a rank that has shut down normally.
  void excuse(int rank) { ranks_[rank].is_watched = false; }
  // Shortens the timeout, to name a dead rank before the launcher kills all the others.
  void hurry(Clock::time_point now);

  std::optional<std::string> verdict(Clock::time_point now);

 private:
  struct Watched {
    bool is_watched = false;
    bool ever_heard = false;
    Clock::time_point last_heard;
    Activity activity = Activity::working;
  };

  void restart(Clock::time_point now);
  std::vector<int> silent_for(Seconds time, Clock::time_point now) const;
  bool is_cut_off(Clock::time_point now) const;
  std::optional<std::string> judge_silence(Clock::time_point now) const;
  std::optional<std::string> judge_halt(Clock::time_point now);
  std::optional<std::string> judge_deadlock(Clock::time_point now);

  int rank_;
  Hosts hosts_;
  Seconds timeout_;
  bool is_hurried_ = false;
  std::vector<Watched> ranks_;
  Clock::time_point judged_at_, advanced_at_, any_advanced_at_;
};

}  // namespace sfi
