// The scheduler's part in recall: which requests get a sketch, and the pages that sketches take.
#include "coordinator/engine/scheduler.h"

namespace sfi {

// `max_tokens` is often all the room there is. So the sketch takes only the start of a very long
// answer, and such an answer may be shortened to make room for it.
void SchedulerSettings::fit_sketch(SequenceRequest& request) const {
  constexpr int32_t kMostSketchedAnswer = 8192;
  SfiOptions& options = request.settings.options;
  int32_t& max_tokens = request.settings.max_tokens;
  const int64_t length = request.prompt_end() + std::min(max_tokens, kMostSketchedAnswer);
  const int64_t num_pages = count_sketched_pages(options, heads, length);
  PoolSize left = pools_for(request);
  left.pages -= sketches.num_pool_pages(num_pages);
  const int64_t longest = num_pages > 0 && left.device_pages() > 0 ? left.max_length(options) : 0;
  if (longest < length) {
    options.recall = request.most_sketched = 0;
    return;
  }
  request.most_sketched = static_cast<int32_t>(num_pages);
  max_tokens = static_cast<int32_t>(std::min<int64_t>(max_tokens, longest - request.prompt_end()));
}

bool SchedulerSettings::fits_sketches(const SfiOptions& options, int64_t length, int64_t batch,
                                      int64_t num_shared) const {
  const int64_t num_pages = count_sketched_pages(options, heads, length);
  if (num_pages == 0) return true;
  const int64_t shared = sketches.num_full_pool_pages(num_shared / kPageTokens);
  const int64_t taken =
      shared + ceil_div(batch, num_ranks) * (sketches.num_pool_pages(num_pages) - shared);
  const PoolSize all = pools();
  const int64_t counted_again = (batch - 1) * (num_shared / kPageTokens / num_ranks);
  return taken + batch * all.pages_needed(options, length) - counted_again <= all.pages &&
         taken + batch * all.device_pages_needed(options, length) <= all.device_pages();
}

// For each rank, the most sketch pages that `state` could share with a sequence that decodes there.
std::vector<std::span<const int64_t>> Scheduler::find_shared_sketches(
    const SequenceState& state) const {
  std::vector<std::span<const int64_t>> shared(settings_.num_ranks);
  if (state.request.most_sketched == 0) return shared;
  for (const auto& [id, other] : running_) {
    const auto num_pages =
        std::min<int64_t>({state.tokens_shared_with(other) / kPageTokens,
                           state.request.most_sketched, other.request.most_sketched});
    const size_t count = settings_.sketches.num_full_pool_pages(num_pages);
    std::span<const int64_t>& most = shared[other.reservation.decoding_rank];
    if (count > most.size()) most = std::span(other.sketch_pages).first(count);
  }
  return shared;
}

void Scheduler::hold_sketch(SequenceState& state) {
  const int rank = state.reservation.decoding_rank;
  const std::span<const int64_t> shared = find_shared_sketches(state)[rank];
  const int64_t num_new = settings_.sketch_pages(state.request) - std::ssize(shared);
  state.sketch_pages.assign(shared.begin(), shared.end());
  for (int64_t i = 0; i < num_new; ++i) state.sketch_pages.push_back(next_sketch_page_++);
  for (const int64_t page : state.sketch_pages) ++sketch_holders_[page];
  ledger_.count_sketch_pages(rank, num_new);
  pages_.take_room(rank, num_new);
}

void Scheduler::release_sketch(const SequenceState& state) {
  int64_t num_freed = 0;
  for (const int64_t page : state.sketch_pages) {
    if (--sketch_holders_.at(page) > 0) continue;
    sketch_holders_.erase(page);
    ++num_freed;
  }
  ledger_.count_sketch_pages(state.reservation.decoding_rank, -num_freed);
  pages_.take_room(state.reservation.decoding_rank, -num_freed);
}

}  // namespace sfi
