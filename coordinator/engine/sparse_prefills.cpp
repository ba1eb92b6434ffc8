// The scheduler's part in sparse prefills: which rows are sparse, and the names of their pages.
#include "coordinator/engine/scheduler.h"
#include "coordinator/engine/sparse_prefill.h"

namespace sfi {

// A prompt's scores must not depend on later tokens, as a run's choice of blocks does.
void SchedulerSettings::fit_sparse_rows(SequenceRequest& request) const {
  const SfiOptions& options = request.settings.options;
  if (!options.sparse_prefill || !has_support || request.scores_prompt) return;
  request.sparse_rows = sparse_rows_of(request.prompt_end());
  const PoolSize left = pools_for(request);
  if (left.device_pages() <= 0 || left.max_length(options) <= request.prompt_end())
    request.sparse_rows = {};
}

// Sparse pages go on from a dense prefix, whose length is part of their names. This takes the
// prefix that leaves the least to compute, and the longest of equals.
void Scheduler::name_sparse_pages(SequenceRequest& request) {
  Range& rows = request.sparse_rows;
  const int64_t end = rows.end() / kPageTokens;
  if (rows.count == 0 || request.names.pages.empty()) return;
  const float threshold = request.settings.options.sparse_threshold;
  const std::span<const Digest> dense = std::span(request.names.pages).first(end);
  const auto is_filled = [&](int64_t index) {
    const SharedPage* page = pages_.prefixes().find(dense[index]);
    return page != nullptr && page->num_filled == kPageTokens;
  };
  int64_t best_fork = 0, most_known = 0;
  for (int64_t fork = rows.first / kPageTokens;; ++fork) {
    int64_t known = fork;  // a running sequence's pages count before they are filled
    while (known < end &&
           pages_.prefixes().find(sparse_name(dense[known], fork, threshold)) != nullptr)
      ++known;
    if (known >= most_known) std::tie(best_fork, most_known) = std::pair(fork, known);
    if (fork == end || !is_filled(fork)) break;
  }
  rows = best_fork == end ? Range{} : Range{best_fork, end - best_fork}.times(kPageTokens);
  if (rows.count > 0) request.names.fork_sparse({best_fork, end - best_fork}, threshold);
}

void Scheduler::record_blocks(const Plan& plan, const BlockCounts& counts) {
  const Span& span = plan.spans.front();
  const auto found = running_.find(span.sequence);
  if (found == running_.end() || counts.num_seen == 0) return;
  double& factor = found->second.read_factor;
  factor += (counts.share() / usual_read_share(span.first_position) - factor) / 4;
  if (settings_.fixed_speeds) return;
  last_work_ = cost_.chunk({span.first_position, span.num_rows}, plan.layers(cost_.num_layers()),
                           sparse_cost_share(counts.share()));
}

}  // namespace sfi
