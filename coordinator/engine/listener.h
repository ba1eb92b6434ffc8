// How the engine tells a client of its sequence.
#pragma once

#include <array>
#include <future>
#include <optional>
#include <span>
#include <string>

#include "worker/plan.h"

namespace sfi {

// From the best to the worst.
enum class Ending : uint8_t {
  stop,    // an end token, or the listener said so
  length,  // `max_tokens`, or no room for more
  cancelled,
  failed,
};

inline constexpr std::array kEndingNames{"stop", "length", "cancelled", "failed"};

inline const char* name_of(Ending ending) { return kEndingNames.at(static_cast<size_t>(ending)); }

struct Progress {
  int64_t prefilled_tokens = 0;
  std::optional<double> seconds_left;  // empty while it is queued
};

struct Outcome {
  Ending ending = Ending::cancelled;
  std::string error;  // if it failed
  int64_t num_generated = 0;
  int64_t cached_tokens = 0;  // of the prompt
  int64_t slow_steps = 0;     // with the prefill
  int64_t fast_steps = 0;
  int64_t approximated_tokens = 0;
  int64_t drafted = 0;     // in exact mode, where `fast_steps` counts those that were accepted
  Traffic traffic;         // of all ranks, after the prefill
  int64_t disk_bytes = 0;  // its share of what those read
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

// Hears of one sequence, on the engine's thread. It must not block. If it throws, the sequence
// fails.
class Listener {
 public:
  virtual ~Listener() = default;
  // Between rounds, queued or not.
  virtual void on_progress(const Progress& /*progress*/) {}
  // If the request asked: before the first token, for each token of the prompt but its first.
  virtual void on_prompt_scores(std::span<const Sampled> /*scores*/) {}
  // These two if the request asked. One may come again, for a sequence that is recomputed.
  virtual void on_observation(const Observation& /*observation*/) {}
  virtual void on_support(const SupportShares& /*shares*/) {}
  // Returning false stops the sequence at this token.
  virtual bool on_token(const GeneratedToken& token) = 0;
  // Always the last call.
  virtual void on_end(const Outcome& outcome) = 0;
};

// For a client that waits on a thread of its own.
class WaitingListener : public Listener {
 public:
  void on_end(const Outcome& outcome) override { outcome_.set_value(outcome); }

  // These two until `wait`.
  bool has_ended() const { return ended_.wait_for(Seconds(0)) == std::future_status::ready; }
  void wait_until_ended() const { ended_.wait(); }
  // Throws PeerError if the sequence failed. Call it once.
  Outcome wait() {
    Outcome outcome = ended_.get();
    if (outcome.ending == Ending::failed) throw PeerError(outcome.error);
    return outcome;
  }

 private:
  std::promise<Outcome> outcome_;
  std::future<Outcome> ended_ = outcome_.get_future();
};

}  // namespace sfi
