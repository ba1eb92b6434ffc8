#include "coordinator/engine/default_split.h"

#include <fmt/ranges.h>

#include "coordinator/engine/pool_size.h"

namespace sfi {
namespace {

constexpr int64_t kUsefulTokens = 32 * kKiB;  // of KV, on all ranks together
constexpr int kLargestSuggestedGroup = 256;

bool leaves(const ModelOutline& model, const Split& split, std::span<const RankRoom> rooms,
            int64_t kv_bytes) {
  const int64_t weights = member_weight_bytes(model, split);
  const bool is_mapped = split.is_whole() && !model.is_copied();
  return std::ranges::all_of(rooms, [&](const RankRoom& room) {
    return weights / (is_mapped ? room.num_mapping : 1) + kv_bytes <= room.bytes;
  });
}

// The working set and the stream's buffers do not shrink with more ranks. NCCL opens after the room
// was measured, and is allowed an eighth of the reserve.
int64_t useful_kv_bytes(const ModelConfig& config, int num_ranks, std::span<const RankRoom> rooms) {
  const PageLayout layout(config);
  const int64_t pages = PoolSize::of(num_ranks, {}, config)
                            .pages_needed({}, std::min(kUsefulTokens, config.max_context()));
  return pages * layout.page_bytes() + StreamBuffers(layout, {2 * pages, 1}).bytes.device +
         (num_ranks > 1 ? rooms.front().reserve / 8 : 0);
}

int64_t least_room(std::span<const RankRoom> rooms) {
  return std::max<int64_t>(std::ranges::min(rooms, {}, &RankRoom::bytes).bytes, 0);
}

std::optional<Split> smallest_that_leaves(const ModelOutline& model, int num_ranks,
                                          std::span<const RankRoom> rooms, int64_t kv_bytes) {
  for (const Split& split : Split::all_of(model.config, num_ranks)) {
    if (leaves(model, split, rooms, kv_bytes)) return split;
  }
  return std::nullopt;
}

}  // namespace

int64_t member_weight_bytes(const ModelOutline& model, const Split& split) {
  return ModelOutline{Share::widest(split).cut(model.config), model.weight_type}.weight_bytes();
}

int64_t own_copy_bytes(const ModelOutline& model, const Split& split) {
  return model.is_copied() || !split.is_whole() ? member_weight_bytes(model, split) : 0;
}

std::string describe_what_fits(const ModelOutline& model, int num_ranks,
                               std::span<const RankRoom> rooms) {
  std::vector<std::string> remedies;
  for (const int64_t kv_bytes : {least_room(rooms) / 4, int64_t{1}}) {
    if (const auto split = smallest_that_leaves(model, num_ranks, rooms, kv_bytes))
      return fmt::format("use --tensor-parallel {}", split->group_size);
  }
  for (int size = 2; size <= kLargestSuggestedGroup && remedies.empty(); size *= 2) {
    const std::optional<Split> split = Split::of(model.config, size);
    if (split && leaves(model, *split, rooms, std::max<int64_t>(least_room(rooms) / 16, 1)))
      remedies.push_back(fmt::format("split them over {} such ranks", size));
  }
  if (smallest_that_leaves({model.config, DType::int8}, num_ranks, rooms, 1))
    remedies.emplace_back("use --weight-dtype int8");
  if (remedies.empty()) return "use ranks with more memory";
  return fmt::format("{}", fmt::join(remedies, ", or "));
}

SplitChoice choose_split(const ModelOutline& model, int num_ranks, std::span<const RankRoom> rooms,
                         std::optional<int64_t> kv_bytes) {
  const std::string sizes =
      fmt::format("the weights take {}, and a rank has {} for weights and KV",
                  format_bytes(model.weight_bytes()), format_bytes(least_room(rooms)));
  const int64_t reserve = rooms.front().reserve;
  if (leaves(model, {}, rooms,
             kv_bytes ? *kv_bytes - reserve : useful_kv_bytes(model.config, num_ranks, rooms)))
    return {{}, true, "each rank has room for all the weights, and for KV"};
  std::vector<int64_t> amounts{least_room(rooms) / 4, 1};
  if (kv_bytes) amounts.insert(amounts.begin(), {*kv_bytes, *kv_bytes - reserve});
  for (const int64_t amount : amounts) {
    if (const auto split = smallest_that_leaves(model, num_ranks, rooms, amount))
      return {*split, true, sizes};
  }
  return {{}, false, sizes + ": " + describe_what_fits(model, num_ranks, rooms)};
}

}  // namespace sfi
