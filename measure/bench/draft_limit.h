// The gain over dense mode that exact mode could have, from steps that are timed for the purpose.
// It uses none of the scheduler's estimates, so it shows where those mislead the policy.
#pragma once

#include <map>

#include "coordinator/engine/engine.h"

namespace sfi {

// The time of each kind of step, for a whole batch.
struct StepTimes {
  std::map<int32_t, double> checking;  // of a slow step, by the drafts of each sequence
  double fast = 0, refresh = 0;
  int32_t min_gap = 1, max_drafts = 0;

  // Interpolates between the counts that were timed, and extrapolates past them.
  double slow(int32_t num_drafts) const;
  // With the best fixed count of fast steps' drafts, if each is right with this chance.
  double gain_by_fast_steps(double chance) const;
  // With the best fixed count of copied drafts, and the best threshold for making any, in
  // hindsight.
  double gain_by_copying(std::span<const SequenceText> texts) const;
};

// Runs the batch in exact mode with each kind of step in turn, and takes medians. Empty if
// `max_tokens` leaves no room for a step of each kind.
std::optional<StepTimes> time_steps(Engine& engine, std::vector<SequenceRequest> batch);

// Runs the batch in exact mode with fast steps' drafts alone. Returns the chance that a draft is
// right if those before it are.
double measure_fast_acceptance(Engine& engine, std::vector<SequenceRequest> batch);

}  // namespace sfi
