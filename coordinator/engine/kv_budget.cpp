#include "coordinator/engine/kv_budget.h"

#include <fmt/format.h>

#include "coordinator/engine/pool_size.h"

namespace sfi {

KvBudget::KvBudget(const ModelConfig& config, int num_ranks, const ByTier& tier_pages,
                   const SfiOptions& options)
    : pages(tier_pages),
      stream_bytes(StreamBuffers(PageLayout(config), pages).bytes),
      longest_in_device(
          PoolSize::of(num_ranks, {.device = pages.device}, config).max_length(options)),
      longest(PoolSize::of(num_ranks, pages, config).max_length(options)) {
  const ByTier each = bytes_per_page(PageLayout(config));
  const StateLayout state(config);
  state_bytes = each.device * state.live_pages(config.max_context(), true);
  saved_state_bytes = each.device * state.saved_pages(config.max_context());
  state_interval = state.interval();
  for (const Tier& tier : kTiers) bytes.*tier.count = pages.*tier.count * each.*tier.count;
}

std::vector<std::string> KvBudget::lines() const {
  std::string tiers;
  for (const Tier& tier : kTiers) {
    tiers += fmt::format("{}{} {} ({} pages)", tiers.empty() ? "" : ", ", tier.name,
                         format_bytes(bytes.*tier.count), pages.*tier.count);
  }
  std::vector<std::string> text{"KV on each rank: " + tiers};
  if (stream_bytes.device > 0) {
    text.push_back(fmt::format("stream buffers on each rank: device {}, host {}",
                               format_bytes(stream_bytes.device), format_bytes(stream_bytes.host)));
  }
  if (state_bytes > 0) {
    text.push_back(fmt::format(
        "of that, a sequence's state takes up to {} on its decoding rank, and {} is saved every {} "
        "tokens",
        format_bytes(state_bytes), format_bytes(saved_state_bytes), state_interval));
  }
  text.push_back(fmt::format("room for a context of {} tokens in device memory, {} with all tiers",
                             longest_in_device, longest));
  return text;
}

}  // namespace sfi
