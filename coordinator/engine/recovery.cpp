// What the scheduler does when the ranks' storage changes under it.
#include "coordinator/engine/scheduler.h"

namespace sfi {
namespace {

// A sequence fails after this many losses with no progress between them. Pages stored by earlier
// processes, whose ids are negative, do not count, because each can be lost only once.
constexpr int kMaxLosses = 5;

}  // namespace

std::vector<SequenceId> Scheduler::lose(const LostPages& pages, const Plan& plan) {
  std::set<PageId> lost = pages_.forget_idle(pages);
  std::set<SequenceId> misled;  // by a saved state that was lost
  for (const SavedState& restored : plan.restored) {
    if (std::ranges::find_first_of(restored.pages, pages, {}, &Page::id) != restored.pages.end())
      misled.insert(restored.sequence);
  }
  std::vector<SequenceId> spoilt;
  if (lost.empty() && misled.empty()) return spoilt;
  for (auto& [id, state] : running_) {
    const std::optional<PageId> newest = pages_.newest_used(state, lost);
    if (!newest && !misled.contains(id)) continue;
    spoilt.push_back(id);
    if (state.length > state.furthest_at_loss) state.num_losses = 0;
    state.furthest_at_loss = std::max(state.furthest_at_loss, state.length);
    state.num_losses += int{newest.value_or(-1) >= 0};
  }
  for (const Span& span : plan.spans) {
    if (std::ranges::binary_search(spoilt, span.sequence))
      pages_.add_written(running_.at(span.sequence), span, lost);
  }
  for (const SavedState& saved : plan.saved) {
    if (!std::ranges::binary_search(spoilt, saved.sequence)) continue;
    for (const Page& page : saved.pages) {
      pages_.forget_idle({page.id});
      lost.insert(page.id);
    }
  }
  // Another sequence may have begun a page that the step went on to write.
  for (const auto& [id, state] : running_) {
    if (!std::ranges::binary_search(spoilt, id) && pages_.newest_used(state, lost))
      spoilt.insert(std::ranges::upper_bound(spoilt, id), id);
  }
  pages_.empty(lost);
  for (const SequenceId id : spoilt) restart(running_.find(id));
  return spoilt;
}

std::vector<Failure> Scheduler::resize_pools(int64_t num_pages) {
  pools_.pages = std::min(num_pages, settings_.pool_pages);
  pools_.cold_pages = pools_.pages - settings_.pools().device_pages();
  ledger_.set_pool_pages(pools_.pages);
  while (ledger_.is_overfull()) {
    restart(std::prev(running_.end()));
    ++num_evictions_;
  }
  pages_.set_pool_pages(pools_.pages);

  std::vector<Failure> failures;
  for (const auto& [id, state] : waiting_) {
    if (state.num_losses >= kMaxLosses) {
      failures.push_back({id});
    } else if (!fits_alone(state)) {
      failures.push_back({id, pages_needed(state)});
    }
  }
  return failures;
}

}  // namespace sfi
