// The scheduler's part in exact mode's drafts: their costs, and the working sets that they need.
#include "coordinator/engine/scheduler.h"

namespace sfi {

// A larger support makes more of the fast steps' drafts right, and costs little while it is small
// beside the context, the weights and the pool. Histograms would show the change, so they rule it
// out.
void SchedulerSettings::raise_budget(SequenceRequest& request) const {
  constexpr int64_t kMostBudget = 8192;
  SfiOptions raised = request.settings.options;
  if (raised.mode != Mode::exact || raised.has_own_budget ||
      request.settings.support_bins.count > 0)
    return;
  const PoolSize pools = pools_for(request);
  const auto like_weights = static_cast<int64_t>(cost.weight_bytes / cost.token_bytes);
  raised.budget =
      static_cast<int32_t>(std::min({request.prompt_end() / 8, like_weights / 4,
                                     pools.device_pages() * kPageTokens / 16, kMostBudget}));
  if (raised.budget > SfiOptions().budget && request.longest() <= pools.max_length(raised))
    request.settings.options = raised;
}

// The reading of the weights is divided among all running sequences, and that of a prompt among
// those that share it. The result refers to this scheduler.
DraftCosts Scheduler::draft_costs(const SequenceState& state) const {
  const SfiOptions& options = state.options();
  const int64_t length = std::max<int64_t>(state.length, state.request.prompt_end());
  const int64_t support = std::min(length, options.working_set_tokens());
  int64_t num_shared = 0;
  for (const auto& [id, other] : running_) {
    if (&other != &state && other.options().mode != Mode::sfi)
      num_shared += state.tokens_shared_with(other);
  }
  const double own_share = static_cast<double>(length) / static_cast<double>(length + num_shared);
  const auto seconds = [this, batch = std::ssize(running_)](double share, int64_t num_tokens,
                                                            int64_t num_rows) {
    const double weights = cost_.without_unchosen(cost_.weights(), batch * num_rows).bytes;
    return cost_.seconds(Work{weights / static_cast<double>(batch)} +
                         cost_.checked_rows(num_tokens, num_rows - 1, batch).reading(share));
  };
  return {cost_.fast_seconds().value_or(seconds(1, support, 1)),
          cost_.refresh_seconds(length, support), std::bind_front(seconds, own_share, length),
          options.min_gap, options.max_drafts()};
}

// The step that checks the drafts adds a token of its own, which must fit in `max_tokens` too.
void Scheduler::settle_drafts(SequenceState& state) const {
  DraftCosts costs = draft_costs(state);
  costs.max_drafts =
      std::min(costs.max_drafts, state.request.settings.max_tokens - state.num_steps - 1);
  state.drafts_are_copied = state.drafts.empty();
  state.drafter->propose({state.request.prompt, std::span(state.generated).first(state.num_steps)},
                         costs, state.drafts);
  state.drafts.resize(std::min<size_t>(state.drafts.size(), costs.max_drafts));
}

// Decides how many tokens fast steps draft after each slow step that this plan may have. A sequence
// takes its working set for that. At other times those pages hold context or the prefix cache.
void Scheduler::plan_drafts(Plan& plan) {
  for (auto& [id, state] : running_) {
    if (!state.drafter || !settings_.has_support) continue;
    catch_up(id, state, plan);
    const bool may_end_prefill =
        state.is_prefilling() &&
        state.chunk_rows_left() <= settings_.max_chunk_rows * settings_.streamed_chunk_factor;
    if (!state.slow_step_due && !may_end_prefill) continue;
    state.drafts_wanted = state.drafter->count_fast_drafts(draft_costs(state));
    pages_.hold_working_set(id, state, state.always_has_working_set() || state.refreshes(), plan);
  }
}

}  // namespace sfi
