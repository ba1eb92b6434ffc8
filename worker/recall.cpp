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

int64_t Recall::prepare(std::span<const Sequence* const> rows) {
  layer_ = {heads_, SketchPlaces::of(heads_, pool_.layout().num_lists())};
  std::vector<int64_t> pool_pages;
  for (const Sequence* sequence : rows) {
    layer_.most_count = std::max(layer_.most_count, count_recalled(*sequence));
    std::ranges::copy(sequence->sketch_page_offsets, std::back_inserter(pool_pages));
  }
  if (layer_.most_count == 0) return 0;
  layer_.most_count = static_cast<int32_t>(round_up(layer_.most_count, kPageTokens));

  const int64_t page_size = heads_.key_size() * 2 * kPageTokens;
  DeviceSpan<const int64_t> rest = pool_pages_.assign(pool_pages);
  std::vector<RecallRow> described;
  AttentionTables tables;
  RecallRow last;
  for (int32_t row = 0; const Sequence* sequence : rows) {
    const int32_t count = count_recalled(*sequence);
    last = described.emplace_back(last.followed_by(
        {rest.first(std::ssize(sequence->sketch_page_offsets)),
         sequence->support.value().positions.span(), sequence->working_set.slots().num_support,
         sequence->num_sketched, count}));
    rest = rest.subspan(std::ssize(sequence->sketch_page_offsets));
    for (int32_t first = 0; first < count; first += kPageTokens) {
      tables.pages.push_back(
          {std::ssize(tables.pages) * page_size, first, std::min(kPageTokens, count - first)});
    }
    tables.rows.push_back({row * heads_.query_size(), row, layer_.most_count});
    tables.groups.push_back({row++, 1, last.expanded_before, last.num_expanded()});
  }
  // A recording serves buffers of one size, so those come in powers of two.
  tables.pages.resize(std::bit_ceil(tables.pages.size()));
  const uint32_t total_pages = std::bit_ceil<uint32_t>(last.pages_before + last.num_pages);
  layer_.total_pages = static_cast<int32_t>(total_pages);
  layer_.pool = pool_.layer(0).data;
  layer_.rows = rows_.assign(described);
  layer_.chosen = chosen_.resize(layer_.num_tasks() * layer_.most_count);
  attention_ = tables_.upload(tables);
  attention_.bounds.group_pages = layer_.most_count / kPageTokens;
  attention_.heads = heads_;
  attention_.heads.kv_type = KvType::bf16;
  attention_.kv = recalled_.resize(std::ssize(tables.pages) * page_size);
  attention_.merge = true;
  return int64_t{layer_.most_count / kPageTokens} << 16 |
         static_cast<int64_t>(std::bit_width(tables.pages.size()) << 8 |
                              std::bit_width(total_pages));
}

void Recall::add(int layer, const AttentionArgs& support) {
  if (layer_.most_count == 0) return;
  layer_.first_list = layer * heads_.num_kv_heads;
  device_.choose_recalled({layer_, support.queries, support.partials, support.scale});
  device_.expand_recalled({layer_, recalled_.span()});
  attention_.queries = support.queries;
  attention_.partials = support.partials;
  attention_.scale = support.scale;
  device_.attend(attention_);
}

}  // namespace sfi
