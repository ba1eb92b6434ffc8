// How the engine reports a sequence's tokens and outcome to its client.
#pragma once

#include <array>
#include <future>
#include <optional>
#include <span>
#include <string>

#include "worker/plan.h"

namespace sfi {

// Ordered from best to worst, so that the maximum gives a whole request's ending.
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
  int64_t cached_tokens = 0;  // prompt tokens that the prefix cache supplied
  int64_t sparse_tokens = 0;  // prompt tokens whose KV a sparse prefill made, cached ones too
  BlockCounts blocks;         // of those that it computed itself
  int64_t slow_steps = 0;     // the prefill counts as one
  int64_t fast_steps = 0;
  int64_t approximated_tokens = 0;
  int32_t recall = 0;         // the option, or 0 if it got no sketch
  int64_t drafted = 0;        // in exact mode, where `fast_steps` counts those that were accepted
  int64_t copied_tokens = 0;  // accepted drafts that were copied from the context
  Traffic traffic;            // sent by all ranks, after the prefill
  int64_t disk_bytes = 0;     // its share of the disk reads after the prefill
  double prefill_seconds = 0;
  double decode_seconds = 0;
  AnswerPages answer_pages;
};

// Receives one sequence's events, on the engine's thread. It must not block. If a call throws, only
// this sequence fails.
class Listener {
 public:
  virtual ~Listener() = default;
  // Called between rounds, also while the sequence is queued.
  virtual void on_progress(const Progress& /*progress*/) {}
  // Called before the first token if `scores_prompt` is set, with all prompt tokens but the first.
  virtual void on_prompt_scores(std::span<const Sampled> /*scores*/) {}
  // Called only if requested. A sequence that is recomputed may repeat earlier calls.
  virtual void on_observation(const Observation& /*observation*/) {}
  // Returning false stops the sequence at this token.
  virtual bool on_token(const GeneratedToken& token) = 0;
  // Always the last call.
  virtual void on_end(const Outcome& outcome) = 0;
};

// For a client that waits on a thread of its own.
class WaitingListener : public Listener {
 public:
  void on_end(const Outcome& outcome) override { outcome_.set_value(outcome); }

  // These two must not be called after `wait`.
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
