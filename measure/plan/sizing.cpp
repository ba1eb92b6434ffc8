#include "measure/plan/sizing.h"

#include <set>

#include "common/error.h"
#include "coordinator/engine/default_split.h"
#include "coordinator/engine/pool_size.h"
#include "coordinator/engine/sparse_prefill.h"
#include "kernels/gpu_limits.h"
#include "worker/working_set.h"

namespace sfi {
namespace {

// Past this, counts of tokens over all ranks could overflow.
constexpr int64_t kLargestSize = int64_t{1} << 50;

void check_question(const SizingQuestion& question) {
  const Workload& work = question.work;
  check_options(work.options);
  if (work.gap > work.options.max_gap) {
    refuse("--gap {} cannot happen, since a slow step comes within {} steps: raise --max-gap",
           work.gap, work.options.max_gap);
  }
  const Hardware& hardware = question.hardware;
  if (const auto obstacle = find_gpu_obstacle(question.model.config); obstacle && hardware.is_gpu)
    refuse("{}: use --hardware cpu", *obstacle);
  for (const auto& [flag, bytes] : {std::pair{"--gpu-memory", hardware.gpu_memory},
                                    {"--host-memory", hardware.host_memory},
                                    {"--disk-space", hardware.disk_space},
                                    {"--kv-device", question.kv.device.value_or(0)},
                                    {"--kv-host", question.kv.host.value_or(0)},
                                    {"--kv-disk", question.kv.disk.value_or(0)}}) {
    if (bytes > kLargestSize) refuse("{} must be at most {}", flag, format_bytes(kLargestSize));
  }
}

RankRoom room_on(const Hardware& hardware, int num_ranks) {
  if (hardware.is_gpu) return RankRoom::of({hardware.gpu_memory, hardware.gpu_memory});
  const int num_local = hardware.num_local_ranks(num_ranks);
  return {hardware.host_memory / num_local, num_local};
}

// All of the hardware counts as free.
ByTier tier_pages_for(const SizingQuestion& question, const KvSizes& sizes, int num_ranks,
                      const Split& split, int64_t weight_bytes) {
  const Hardware& hardware = question.hardware;
  FreeSpace free{.host_bytes = hardware.host_memory,
                 .disk_bytes = hardware.disk_space,
                 .num_local_ranks = hardware.num_local_ranks(num_ranks)};
  free.host_bytes = std::max<int64_t>(
      free.host_bytes - free.num_local_ranks * own_copy_bytes(question.model, split), 0);
  if (hardware.is_gpu) free.gpu_spare_bytes = room_on(hardware, num_ranks).bytes - weight_bytes;
  return choose_tier_pages(PageLayout(Share{split}.cut(question.model.config)), sizes, free,
                           weight_bytes);
}

// Empty if the hardware holds the weights and the tiers.
std::string hardware_obstacle(const SizingQuestion& question, const Estimate& estimate) {
  const Hardware& hardware = question.hardware;
  const KvBudget& budget = estimate.budget;
  const int64_t weights = estimate.weight_bytes;
  const int64_t copied = own_copy_bytes(question.model, estimate.split);
  const int64_t memory = hardware.is_gpu ? hardware.gpu_memory : hardware.host_memory;
  if (weights >= memory || (budget.pages.device == 0 && !question.kv.device)) {
    const RankRoom room = room_on(hardware, estimate.num_ranks);
    return fmt::format("each rank holds {} of weights, which leaves no room for KV in {}: {}",
                       format_bytes(weights), format_bytes(memory),
                       describe_what_fits(question.model, estimate.num_ranks, {&room, 1}));
  }
  const int64_t local = hardware.num_local_ranks(estimate.num_ranks);
  const int64_t device = budget.bytes.device + budget.stream_bytes.device;
  const int64_t host = local * (budget.bytes.host + budget.stream_bytes.host + copied);
  const int64_t mapped = weights - copied;
  const auto excess = [](const char* place, int64_t needed, int64_t held, const char* flags) {
    return needed <= held ? ""
                          : fmt::format("{} would hold {}, and has {}: lower {}", place,
                                        format_bytes(needed), format_bytes(held), flags);
  };
  for (const std::string& text :
       {hardware.is_gpu ? excess("a GPU", weights + device, memory, "--kv-device") : "",
        hardware.is_gpu ? excess("a host's memory", host, hardware.host_memory, "--kv-host")
                        : excess("a host's memory", mapped + local * device + host, memory,
                                 "--kv-device or --kv-host"),
        excess("a host's disk", local * budget.bytes.disk, hardware.disk_space, "--kv-disk")}) {
    if (!text.empty()) return text;
  }
  return {};
}

// From here to `recall_for`, a question's model is one member's share.
//
// Pages on the fullest rank, when the sequences are spread evenly.
struct PagesWanted {
  int64_t all, in_device;
  int64_t sketch;  // of one sequence

  PagesWanted(const SizingQuestion& question, Mode mode, const PoolSize& pool) {
    const Workload& work = question.work;
    const ModelConfig& config = question.model.config;
    SfiOptions options = work.options;
    options.mode = mode;
    sketch = SketchPlaces::of(config.heads, PageLayout(config).num_lists())
                 .num_pool_pages(count_sketched_pages(options, config.heads, work.context));
    const int64_t summaries =
        options.sparse_prefill ? pool.summary_pages(sparse_rows_of(work.context).end()) : 0;
    const int64_t working = ceil_div(work.batch, pool.num_ranks) *
                                (pool.decoding_pages(options, work.context) + sketch) +
                            work.batch * summaries;
    all = working + pool.context_pages(work.batch * round_up(work.context, kPageTokens));
    in_device = working + work.batch * pool.written_pages(options, work.context);
  }
};

// Empty if the tiers hold the workload.
std::string workload_obstacle(const SizingQuestion& question, Mode mode, const PoolSize& pool) {
  const PagesWanted wanted(question, mode, pool);
  const int64_t page_bytes = PageLayout(question.model.config).page_bytes();
  const auto size = [&](int64_t pages) {
    return format_bytes(checked_product(pages, page_bytes).value_or(INT64_MAX));
  };
  const char* or_without = wanted.sketch > 0 ? ", or set --recall 0" : "";
  if (wanted.all > pool.pages) {
    return fmt::format(
        "a rank needs {} of KV, and has room for {}: add ranks, or raise --kv-host or --kv-disk{}",
        size(wanted.all), size(pool.pages), or_without);
  }
  if (wanted.in_device > pool.device_pages()) {
    return fmt::format(
        "a rank needs {} of device memory for working sets and new pages, and has {}: lower "
        "--batch or --budget, or raise --kv-device{}",
        size(wanted.in_device), size(pool.device_pages()), or_without);
  }
  return {};
}

// As the server does, this drops recall only if one sequence alone has no room for its sketch.
int32_t recall_for(SizingQuestion question, const PoolSize& pool) {
  question.work.batch = 1;
  return workload_obstacle(question, Mode::sfi, pool).empty() ? question.work.options.recall : 0;
}

// It keeps all of its KV in device memory, beside its share of the weights.
bool tensor_parallel_fits(const SizingQuestion& question, const Bounds& bounds, int num_ranks) {
  const int64_t weights = question.model.weight_bytes() / bounds.weight_parts();
  const int64_t pages =
      tier_pages_for(question, {.host = 0, .disk = 0}, num_ranks, {}, weights).device;
  return question.work.batch * question.work.context <= pages * kPageTokens * bounds.kv_parts();
}

Estimate fastest_layout(const SizingQuestion& question, int num_ranks) {
  Estimate best = estimate(question, num_ranks, {});
  for (const Split& split : Split::all_of(question.model.config, num_ranks)) {
    if (split.is_whole() || split.group_size > question.group_size.value_or(num_ranks)) continue;
    if (best.sfi && !question.hardware.keeps_within_hosts(num_ranks, split.group_size)) continue;
    Estimate other = estimate(question, num_ranks, split);
    if (other.sfi && (!best.sfi || other.sfi->token.seconds < best.sfi->token.seconds))
      best = std::move(other);
  }
  return best;
}

std::optional<int> fewest_useful_ranks(const std::vector<Estimate>& all, Bound Speed::* bound) {
  std::optional<double> best;
  for (const Estimate& each : all) {
    if (!each.sfi) continue;
    const double seconds = (*each.sfi.*bound).seconds;
    best = std::min(best.value_or(seconds), seconds);
  }
  for (const Estimate& each : all) {
    if (each.sfi && (*each.sfi.*bound).seconds <= *best * Sizing::kLeastGain) return each.num_ranks;
  }
  return std::nullopt;
}

}  // namespace

Estimate estimate(const SizingQuestion& asked, int num_ranks, const Split& split) {
  const int64_t weight_bytes = member_weight_bytes(asked.model, split);
  const ByTier pages = tier_pages_for(asked, asked.kv, num_ranks, split, weight_bytes);
  SizingQuestion question = asked;
  question.model.config = Share{split}.cut(asked.model.config);
  const PoolSize pool = PoolSize::of(num_ranks / split.head_parts, pages, question.model.config);
  question.work.options.recall = recall_for(question, pool);
  const Bounds bounds(asked.model, question.hardware, question.work, num_ranks, split);
  const PagesWanted wanted(question, Mode::sfi, pool);
  Estimate result{.num_ranks = num_ranks,
                  .split = split,
                  .weight_bytes = weight_bytes,
                  .budget = {question.model.config, pool.num_ranks, pages, question.work.options},
                  .spills = wanted.all > pages.device,
                  .exact_spills = PagesWanted(question, Mode::exact, pool).all > pages.device,
                  .recall = question.work.options.recall,
                  .sketch_bytes = wanted.sketch * PageLayout(question.model.config).page_bytes(),
                  .sfi_ring_bytes = bounds.ring_bytes(Mode::sfi),
                  .dense_ring_bytes = bounds.ring_bytes(Mode::dense)};
  if (tensor_parallel_fits(asked, bounds, num_ranks))
    result.tensor_parallel = bounds.tensor_parallel();
  result.obstacle = hardware_obstacle(asked, result);
  if (!result.obstacle.empty()) return result;
  if (workload_obstacle(question, Mode::dense, pool).empty())
    result.dense = bounds.engine(Mode::dense, pages);
  if (workload_obstacle(question, Mode::exact, pool).empty())
    result.exact = bounds.engine(Mode::exact, pages);
  result.obstacle = workload_obstacle(question, Mode::sfi, pool);
  if (result.obstacle.empty()) result.sfi = bounds.engine(Mode::sfi, pages);
  return result;
}

Sizing Sizing::of(const SizingQuestion& question) {
  check_question(question);
  const RankRoom room = room_on(question.hardware, question.num_ranks);
  const SplitChoice choice =
      question.group_size
          ? SplitChoice{Split::required(question.model.config, question.num_ranks,
                                        *question.group_size)}
          : choose_split(question.model, question.num_ranks, {&room, 1}, question.kv.device);
  Sizing sizing{question, estimate(question, question.num_ranks, choice.split),
                choice.fits ? choice.reason : ""};
  std::set<int> counts{question.num_ranks};
  for (int count = 1; count <= kMostRanks; count *= 2) counts.insert(count);
  for (const int count : counts) sizing.by_ranks.push_back(fastest_layout(question, count));
  sizing.prefill_ranks = fewest_useful_ranks(sizing.by_ranks, &Speed::prefill);
  sizing.decode_ranks = fewest_useful_ranks(sizing.by_ranks, &Speed::token);
  const int last = std::max({question.num_ranks, 2 * sizing.prefill_ranks.value_or(0),
                             2 * sizing.decode_ranks.value_or(0)});
  std::erase_if(sizing.by_ranks, [&](const Estimate& each) { return each.num_ranks > last; });
  return sizing;
}

}  // namespace sfi
