#include "worker/recall.h"

#include <bit>

namespace sfi {
namespace {

// Every list drops at least this many of the tokens that the sketch has.
int32_t count_recalled(const Sequence& sequence) {
  const Candidates candidates(sequence.options(), sequence.working_set.slots().length);
  const int32_t end = std::min(candidates.end, sequence.num_sketched * kPageTokens);
  return std::clamp(end - candidates.first - candidates.num_kept, 0, sequence.options().recall);
}

}  // namespace

// A recording serves buffers of one size, so their sizes are rounded up.
int64_t Recall::prepare(std::span<const Sequence* const> rows) {
  layer_ = {heads_, SketchPlaces::of(heads_, pool_.layout().num_lists())};
  std::vector<int64_t> pool_pages;
  for (const Sequence* sequence : rows) {
    layer_.most_count = std::max(layer_.most_count, count_recalled(*sequence));
    std::ranges::copy(sequence->sketch_page_offsets, std::back_inserter(pool_pages));
  }
  if (layer_.most_count == 0) return 0;
  layer_.most_count = static_cast<int32_t>(round_up(layer_.most_count, kPageTokens));

  DeviceSpan<const int64_t> rest = pool_pages_.assign(pool_pages);
  std::vector<RecallRow> described;
  int32_t num_pages = 0;
  for (const Sequence* sequence : rows) {
    described.push_back({rest.first(std::ssize(sequence->sketch_page_offsets)),
                         sequence->support.value().positions.span(),
                         sequence->working_set.slots().num_support, sequence->num_sketched,
                         count_recalled(*sequence), num_pages});
    rest = rest.subspan(std::ssize(sequence->sketch_page_offsets));
    num_pages += sequence->num_sketched;
  }
  const auto size_class = static_cast<int>(std::bit_width<uint32_t>(num_pages - 1));
  layer_.total_pages = 1 << size_class;
  layer_.pool = pool_.layer(0).data;
  layer_.rows = rows_.assign(described);
  layer_.chosen = chosen_.resize(layer_.num_tasks() * layer_.most_count);
  return int64_t{layer_.most_count / kPageTokens} << 8 | size_class;
}

void Recall::add(int layer, const AttentionArgs& support) {
  if (layer_.most_count == 0) return;
  layer_.first_list = layer * heads_.num_kv_heads;
  device_.choose_recalled({layer_, support.queries, support.partials, support.scale});
  device_.attend_recalled({layer_, support.queries, support.partials, support.scale});
}

}  // namespace sfi
