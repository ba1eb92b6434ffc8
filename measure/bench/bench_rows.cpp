// Which rows a benchmark has, and how each is set up.
#include "measure/bench/bench.h"

namespace sfi {
namespace {

constexpr int64_t kDeviceShare = 10;  // one in this many pages stays on the device

KvSizes sizes_for(const BenchRow& row, const SequenceSettings& settings, const ModelConfig& config,
                  int num_ranks) {
  const PageLayout layout(config);
  const PoolSize pools{.num_ranks = num_ranks, .cold_pages = 1, .state = StateLayout(config)};
  const int64_t length = row.context + 1 + settings.max_tokens;
  const int64_t pages = row.batch * pools.context_pages(length);
  const int64_t sketch =
      SketchPlaces::of(config.heads, layout.num_lists())
          .num_pool_pages(count_sketched_pages(settings.options, config.heads, length));
  const int64_t device =
      row.batch * (pools.decoding_pages(settings.options, length) + sketch) +
      std::max({pages / kDeviceShare, row.batch * pools.written_pages(settings.options, length),
                int64_t{2}});
  const ByTier each = bytes_per_page(layout);
  return {device * each.device, row.tier == "host" ? (pages + 2) * each.host : 0,
          row.tier == "disk" ? (pages + 2) * each.disk : 0};
}

std::vector<BenchRow> list_work(const BenchSettings& settings) {
  std::vector<BenchRow> rows;
  for (const int64_t tokens : settings.prefill_tokens) {
    if (tokens > 0) rows.push_back({.is_prefill = true, .context = tokens});
  }
  for (const int64_t context : settings.contexts) {
    if (context == 0) continue;
    for (const int64_t batch : settings.batches) {
      for (const Mode mode : settings.modes)
        rows.push_back({.mode = mode, .context = context, .batch = batch});
    }
  }
  return rows;
}

}  // namespace

SequenceSettings settings_for(const BenchRow& row, const BenchSettings& settings) {
  SequenceSettings own{.options = settings.options,
                       .max_tokens = row.is_prefill ? 1 : settings.timed_tokens() + 2,
                       .ignore_eos = true};
  own.options.mode = row.mode;
  fit_recall(own.options, row.context);
  if (row.lacks_sketch) own.options.recall = 0;
  own.options.has_own_budget = true;  // a scripted acceptance would not gain from a larger one
  // Random keys give it no rival, which would leave the gather nothing to do.
  if (settings.synthetic) own.options.recency = 0;
  if (row.mode != Mode::exact && settings.gap > 0)
    own.options.min_gap = own.options.max_gap = settings.gap;
  return own;
}

std::vector<BenchRow> list_rows(const BenchSettings& settings, ModelConfig config,
                                const Mesh& mesh) {
  std::vector<BenchRow> rows;
  for (const WeightType weights : settings.weight_types) {
    for (const KvType kv : settings.kv_types) {
      config.heads.kv_type = kv;
      const PageLayout layout(config);
      for (const std::string& tier : settings.tiers) {
        for (BenchRow& row : list_work(settings)) {
          row.tier = tier;
          row.storage = {weights, kv,
                         tier == "device"
                             ? settings.sizes
                             : sizes_for(row, settings_for(row, settings),
                                         mesh.share_of(0).cut(config), mesh.ring_size())};
          row.kv_bytes = row.batch * row.context * layout.token_bytes();
          rows.push_back(std::move(row));
        }
      }
    }
  }
  return rows;
}

}  // namespace sfi
