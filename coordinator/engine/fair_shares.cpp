// Shares the `max_running` places fairly: between tenants, then between a tenant's jobs and its
// other requests, and then between requests.
#include <array>

#include "coordinator/engine/scheduler.h"

namespace sfi {

// How many running sequences each party has, at each of the three levels.
class Scheduler::Shares {
 public:
  struct Standing {
    Tenant tenant;
    bool is_job;
    SequenceId request;
    std::array<int64_t, 3> counts;  // running sequences of its tenant, class and request

    // Whether this party should give a place to `other`. It must be at least two places ahead at
    // the first level where they differ, so that the move does not just reverse the imbalance.
    bool yields_to(const Standing& other) const {
      const size_t level = tenant != other.tenant ? 0 : 1 + size_t{is_job == other.is_job};
      return counts.at(level) >= other.counts.at(level) + 2;
    }
  };

  explicit Shares(const SequenceStates& running, std::span<const SequenceId> left_out = {}) {
    const auto counts = [&](SequenceId id) { return std::ranges::count(left_out, id) == 0; };
    for (const auto& [id, state] : running) {
      if (!counts(id)) continue;
      const Party& party = state.request.party;
      ++by_class_[party.tenant].at(size_t{party.is_job});
      ++by_request_[party.request.value_or(id)];
    }
    for (const auto& [id, state] : running) {
      if (counts(id)) running_.emplace_back(id, of(id, state));
    }
  }

  Standing of(SequenceId id, const SequenceState& state) const {
    const Party& party = state.request.party;
    Standing standing{party.tenant, party.is_job, party.request.value_or(id), {}};
    if (const auto found = by_class_.find(party.tenant); found != by_class_.end())
      standing.counts = {found->second[0] + found->second[1],
                         found->second.at(size_t{party.is_job})};
    if (const auto found = by_request_.find(standing.request); found != by_request_.end())
      standing.counts[2] = found->second;
    return standing;
  }

  const std::vector<std::pair<SequenceId, Standing>>& running() const { return running_; }

 private:
  std::map<Tenant, std::array<int64_t, 2>> by_class_;
  std::map<SequenceId, int64_t> by_request_;
  std::vector<std::pair<SequenceId, Standing>> running_;
};

// Finds the running sequence to evict for waiting sequence `id`: the newest one in the largest
// request of the party with the most places. If `id` is long and the places for long sequences are
// all taken, the victim must be long too.
std::optional<SequenceId> Scheduler::find_overserved(SequenceId id, const Shares& shares) const {
  const SequenceState& state = waiting_.at(id);
  const Shares::Standing own = shares.of(id, state);
  const bool needs_long = !state.is_short() && !has_long_place();
  const std::pair<SequenceId, Shares::Standing>* best = nullptr;
  for (const auto& entry : shares.running()) {
    if (!entry.second.yields_to(own) || (needs_long && running_.at(entry.first).is_short()))
      continue;
    if (best == nullptr || entry.second.counts >= best->second.counts) best = &entry;
  }
  return best == nullptr ? std::nullopt : std::optional(best->first);
}

// Returns the sequences to evict so that `id` fits in memory, or none if no such set is found. A
// victim's shared pages are not counted as freed, since other sequences may hold them.
std::vector<SequenceId> Scheduler::choose_victims(SequenceId id, const Plan& plan) const {
  const SequenceState& state = waiting_.at(id);
  PageLedger ledger = ledger_;
  std::vector<SequenceId> victims;
  while (const std::optional<SequenceId> other = find_overserved(id, Shares(running_, victims))) {
    // Workers release before they admit, so one plan cannot admit a sequence and then release it.
    if (std::ranges::count(plan.admitted, *other, &Admission::sequence) > 0) break;
    victims.push_back(*other);
    Reservation freed = running_.at(*other).reservation;
    freed.num_held_by_others = std::ssize(running_.at(*other).request.names.pages);
    ledger.remove(freed);
    if (place(state, ledger)) return victims;
  }
  return {};
}

// Lets a sequence jump the queue if another party has more places than its own, evicting one of
// that party's sequences if no place is free. Only a short sequence may evict to get memory, or
// overtake a request that waits for memory: a long one might take all that is freed and still not
// fit.
void Scheduler::share_places(Plan& plan) {
  if (waiting_.empty()) return;
  std::vector<SequenceId> ids;
  for (const auto& [id, state] : waiting_) ids.push_back(id);
  Shares shares(running_);
  bool takes_long = true;
  bool may_evict = true;  // to get memory; one failed search ends that for this round
  for (const SequenceId id : ids) {
    SequenceState& state = waiting_.at(id);
    const bool may_pass = state.is_short() || takes_long;
    takes_long &= !state.last_to_pass || shares.of(id, state).counts[2] > 0;
    if (!may_pass || !fits_alone(state)) continue;
    if (!find_overserved(id, shares)) continue;
    const bool has_memory = place(state, ledger_).has_value();
    if (!has_memory && (!state.is_short() || !may_evict)) continue;
    if (!has_memory || !has_place_for(state)) {
      const std::vector<SequenceId> victims = choose_victims(id, plan);
      may_evict &= has_memory || !victims.empty();
      for (const SequenceId victim : victims) restart(running_.find(victim));
      num_evictions_ += std::ssize(victims);
      if (!victims.empty()) shares = Shares(running_);
    }
    const std::optional<Reservation> reservation = place(state, ledger_);
    if (!reservation || !has_place_for(state)) continue;
    admit(id, state, *reservation, plan);
    running_.insert(waiting_.extract(id));
    shares = Shares(running_);
  }
}

// Tenants take turns with their long sequences, since memory may hold only one at a time.
std::optional<SequenceId> Scheduler::find_next_long() const {
  std::optional<std::pair<int64_t, SequenceId>> next;
  for (const auto& [id, state] : waiting_) {
    if (state.is_short() || !fits_alone(state)) continue;
    const auto served = last_long_plan_.find(state.request.party.tenant);
    const std::pair turn(served == last_long_plan_.end() ? -1 : served->second, id);
    next = std::min(next.value_or(turn), turn);
  }
  return next ? std::optional(next->second) : std::nullopt;
}

}  // namespace sfi
