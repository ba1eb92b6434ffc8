// The scheduler's part in the states of windowed and DeltaNet layers. A sequence that has one can
// skip cached pages only as far as a state that was saved, and computes the rest again.
#include "coordinator/engine/scheduler.h"

namespace sfi {

// Moves the sequence past what the prefix cache holds. Returns false if it had better wait for
// another that is ahead in their shared prefix, and that will save its state where they part.
bool Scheduler::catch_up(SequenceId id, SequenceState& state, Plan& plan) {
  if (state.paused || pages_.frontier(state) == nullptr) return true;
  state.stored = pages_.first_unfilled(state);
  if (settings_.state.is_empty()) {
    state.length = state.stored;
    return true;
  }
  const int32_t position = pages_.last_saved(state);
  for (const auto& [other_id, other] : running_) {
    const bool is_ahead = other.length > position || (other.length == position && other_id < id);
    if (is_ahead && other.length < state.tokens_shared_with(other)) return false;
  }
  if (position > state.length) {
    plan.restored.push_back({id, position, pages_.use_state(state, position)});
    state.length = position;
  }
  return true;
}

// States are saved at intervals, at the prompt's last shared page, and where the prompt parts from
// what was cached or from a sequence that follows it. Returns INT32_MAX if none of those is left.
int64_t Scheduler::next_save(const SequenceState& state) const {
  const int64_t end = std::ssize(state.request.names.pages) * kPageTokens;
  if (settings_.state.is_empty() || state.length >= end) return INT32_MAX;
  int64_t next = std::min(end, round_up(state.length + 1, settings_.state.interval()));
  const auto offer = [&](int64_t position) {
    if (position > state.length) next = std::min(next, position);
  };
  offer(state.stored - state.stored % kPageTokens);
  for (const auto& [id, other] : running_) {
    if (const int64_t shared = state.tokens_shared_with(other); other.length < shared)
      offer(shared);
  }
  return next;
}

// No room is reserved for saved states, so one is skipped unless idle pages can give way. The pages
// of this plan's other states cannot.
void Scheduler::save_states(Plan& plan) {
  std::vector<Page> kept;
  for (const SavedState& restored : plan.restored)
    std::ranges::copy(restored.pages, std::back_inserter(kept));
  for (SavedState& saved : plan.saved) {
    const SequenceState& state = running_.at(saved.sequence);
    if (state.reservation.stays_in_device && ledger_.spare_device_pages() <= 0) continue;
    saved.pages = pages_.add_state(state, saved.position, kept);
    std::ranges::copy(saved.pages, std::back_inserter(kept));
  }
  std::erase_if(plan.saved, [](const SavedState& saved) { return saved.pages.empty(); });
}

}  // namespace sfi
