#include "measure/plan/layouts.h"

#include <ranges>

namespace sfi {
namespace {

using SpeedOf = std::optional<Speed> Estimate::*;

std::optional<FullLoad> fill(SizingQuestion question, const Split& split, SpeedOf speed) {
  const auto at = [&](int64_t batch) {
    question.work.batch = batch;
    return estimate(question, question.num_ranks, split);
  };
  const auto stays_in_device = [&](int64_t batch) {
    const Estimate found = at(batch);
    const bool spills = speed == &Estimate::sfi ? found.spills : found.exact_spills;
    return found.*speed && (speed == &Estimate::tensor_parallel || !spills);
  };
  const auto batches = std::views::iota(int64_t{2}, Layouts::kMostBatch + 1);
  const auto batch =
      1 + static_cast<int64_t>(std::ranges::partition_point(batches, stays_in_device) -
                               batches.begin());
  const std::optional<Speed> found = at(batch).*speed;
  return found ? std::optional(FullLoad{batch, *found}) : std::nullopt;
}

}  // namespace

Layouts Layouts::of(const SizingQuestion& question) {
  SizingQuestion one = question;
  one.work.batch = 1;
  Layouts layouts{.plain = fill(one, {}, &Estimate::tensor_parallel)};
  double least_seconds = 0, most_tokens = 0;
  for (const Split& split : Split::all_of(one.model.config, one.num_ranks)) {
    layouts.all.push_back({estimate(one, one.num_ranks, split), fill(one, split, &Estimate::exact),
                           fill(one, split, &Estimate::sfi)});
    const auto& [alone, exact, sfi] = layouts.all.back();
    if (!alone.exact || !exact) continue;
    if (layouts.for_latency && !one.hardware.keeps_within_hosts(one.num_ranks, split.group_size))
      continue;
    if (!layouts.for_latency || alone.exact->token.seconds < least_seconds) {
      least_seconds = alone.exact->token.seconds;
      layouts.for_latency = split.group_size;
    }
    if (exact->tokens_per_second() > most_tokens) {
      most_tokens = exact->tokens_per_second();
      layouts.for_throughput = split.group_size;
    }
  }
  return layouts;
}

}  // namespace sfi
