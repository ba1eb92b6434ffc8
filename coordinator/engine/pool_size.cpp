#include "coordinator/engine/pool_size.h"

#include <ranges>

namespace sfi {

PoolSize PoolSize::of(int num_ranks, const ByTier& pages, const ModelConfig& config) {
  return {num_ranks, pool_pages(pages), pool_pages(pages) - pages.device, StateLayout(config)};
}

int64_t PoolSize::context_pages(int64_t length) const {
  return ceil_div(ceil_div(length, kPageTokens), num_ranks);
}

int64_t PoolSize::working_pages(const SfiOptions& options, int64_t length) {
  return ceil_div(std::min(options.working_set_tokens(), length), kPageTokens);
}

// In the worst case the rows start at the last token of a page.
int64_t PoolSize::written_pages(const SfiOptions& options, int64_t length) const {
  if (cold_pages == 0) return 0;
  const int64_t rows =
      options.mode == Mode::dense ? 1 : std::max(options.max_gap, options.prompt_rows);
  return context_pages(std::min(length, rows + kPageTokens - 1));
}

int64_t PoolSize::max_length(const SfiOptions& options) const {
  const auto counts = std::views::iota(int64_t{1}, pages * num_ranks + 1);
  const auto too_many = std::ranges::partition_point(counts, [&](int64_t count) {
    return pages_needed(options, count * kPageTokens) <= pages &&
           device_pages_needed(options, count * kPageTokens) <= device_pages();
  });
  return static_cast<int64_t>(too_many - counts.begin()) * kPageTokens;
}

}  // namespace sfi
