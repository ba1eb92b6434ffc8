#pragma once

#include <atomic>
#include <vector>

#include "coordinator/engine/listener.h"

namespace sfi {

// Records each of a sequence's tokens with its time. Read `steps` only after the sequence has
// ended.
class Stopwatch : public WaitingListener {
 public:
  struct Step {
    Clock::time_point end;
    GeneratedToken token;
  };

  void on_progress(const Progress& progress) override {
    prefilled_tokens = progress.prefilled_tokens;
  }
  bool on_token(const GeneratedToken& token) override {
    steps.push_back({Clock::now(), token});
    return true;
  }

  const Clock::time_point made_at = Clock::now();
  std::atomic<int64_t> prefilled_tokens = 0;
  std::vector<Step> steps;
};

}  // namespace sfi
