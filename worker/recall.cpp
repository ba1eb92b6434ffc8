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

// A recording serves launches of one size, so sizes are rounded up. Sequences that share a sketch
// still have guesses of their own, so a large batch is taken in slices.
int64_t Recall::prepare(std::span<const Sequence* const> rows) {
  layer_ = {heads_, SketchPlaces::of(heads_, pool_.layout().num_lists())};
  std::vector<int64_t> pool_pages;
  uint64_t most_pages = 0, total_pages = 0;
  for (const Sequence* sequence : rows) {
    layer_.most_count = std::max(layer_.most_count, count_recalled(*sequence));
    most_pages = std::max<uint64_t>(most_pages, sequence->num_sketched);
    total_pages += sequence->num_sketched;
    std::ranges::copy(sequence->sketch_page_offsets, std::back_inserter(pool_pages));
  }
  if (layer_.most_count == 0) return 0;
  layer_.most_count = static_cast<int32_t>(round_up(layer_.most_count, kPageTokens));
  const uint64_t room = std::max(std::bit_floor<uint64_t>(device_.tuning().guesses_at_once /
                                                          heads_.num_kv_heads / kPageTokens),
                                 std::bit_ceil(most_pages));
  const uint64_t slice_rows =
      total_pages <= room ? std::bit_ceil(rows.size()) : room / std::bit_ceil(most_pages);
  const uint64_t slice_pages = std::min(std::bit_ceil(total_pages), room);

  DeviceSpan<const int64_t> rest = pool_pages_.assign(pool_pages);
  std::vector<RecallRow> described;
  for (int32_t pages_before = 0; const Sequence* sequence : rows) {
    if (described.size() % slice_rows == 0) pages_before = 0;
    described.push_back({rest.first(std::ssize(sequence->sketch_page_offsets)),
                         sequence->support.value().positions.span(),
                         sequence->working_set.slots().num_support, sequence->num_sketched,
                         count_recalled(*sequence), pages_before});
    rest = rest.subspan(std::ssize(sequence->sketch_page_offsets));
    pages_before += sequence->num_sketched;
  }
  slice_rows_ = static_cast<int64_t>(slice_rows);
  layer_.total_pages = static_cast<int32_t>(slice_pages);
  layer_.pool = pool_.layer(0).data;
  layer_.rows = rows_.assign(described);
  layer_.chosen = chosen_.resize(layer_.num_tasks() * layer_.most_count);
  return int64_t{layer_.most_count / kPageTokens} << 16 | std::countr_zero(slice_rows) << 8 |
         std::countr_zero(slice_pages);
}

void Recall::add(int layer, const AttentionArgs& support) {
  if (layer_.most_count == 0) return;
  layer_.first_list = layer * heads_.num_kv_heads;
  for (int64_t first = 0; first < layer_.rows.size(); first += slice_rows_) {
    RecallLayer slice = layer_;
    slice.rows = layer_.rows.subspan(first, std::min(slice_rows_, layer_.rows.size() - first));
    slice.chosen = layer_.chosen.subspan(first * heads_.num_kv_heads * layer_.most_count);
    device_.choose_recalled({slice, support.queries.subspan(first * heads_.query_size()),
                             support.partials.subspan(first * partial_size(heads_)),
                             support.scale});
  }
  device_.attend_recalled({layer_, support.queries, support.partials, support.scale});
}

}  // namespace sfi
