#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>

namespace sfi {

enum class Activity : uint8_t {
  working,
  idle,         // waits for a control message
  in_transfer,  // waits for tensors
  halted,       // is in a step, and has used no processor time
};

// What a rank's main thread is doing, for its control thread to sample.
class Pulse {
 public:
  // For as long as it lives, the calling thread counts as `activity`, unless it shows progress.
  class Scope {
   public:
    Scope(Pulse& pulse, Activity activity);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Pulse& pulse_;
    Activity outer_;
  };

  // Marks a step. Even a slow step keeps using CPU time, so one that uses none counts as halted.
  Scope watch_step();

  // The activity since the last sample, or `working` if it changed. Only one thread may call it.
  Activity sample();

 private:
  std::atomic<Activity> activity_ = Activity::working;
  std::atomic<int64_t> num_changes_ = 0;
  std::atomic<clockid_t> clock_ = CLOCK_MONOTONIC;

  int64_t sampled_changes_ = 0;
  timespec sampled_time_{};
};

}  // namespace sfi
