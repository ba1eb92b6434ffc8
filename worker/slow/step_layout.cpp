#include "worker/slow/step_layout.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sfi {
namespace {

// The fewest rows per rank for which a Relay pays. A relay reads the pages once for each rank's
// block, and with fewer rows that reading would dominate.
constexpr int64_t kMinRelayedRows = 192;

enum class RowKind : uint8_t { chunk, taken_over, tail, samples };

struct Row {
  SpanLayout* span;
  Token token, next_token;
  int32_t position;
  size_t page_index;
  int owner;
  RowKind kind;
  int32_t index = 0;         // among all ranks' rows
  int64_t query_offset = 0;  // in the gathered buffer, as floats
  int64_t kv_offset = 0;     // in the gathered buffer, as bf16, if it travels
};

// Lists the rows of all ranks in the plan's order, each with its initial owner.
std::vector<Row> list_rows(const Plan& plan, std::vector<SpanLayout>& spans) {
  std::vector<Row> rows;
  for (SpanLayout& layout : spans) {
    const Span& span = *layout.span;
    const PageTable& table = layout.sequence->table;
    size_t page = 0;
    for (int32_t i = 0; i < span.num_rows; ++i) {
      const int32_t position = span.first_position + i;
      page = table.find(position, page);
      const Token next = i + 1 < span.num_rows ? plan.tokens.at(rows.size() + 1) : span.next_token;
      Row row{&layout, plan.tokens.at(rows.size()), next,          position,
              page,    table.pages()[page].owner,   RowKind::chunk};
      if (position < span.first_unstored) row.kind = RowKind::taken_over;
      if (i >= span.num_chunk_rows()) {
        row.owner = layout.sequence->decoding_rank();
        row.kind = i + 1 + span.num_drafts >= span.num_rows ? RowKind::samples : RowKind::tail;
      }
      rows.push_back(row);
    }
  }
  return rows;
}

// Moves chunk rows from busy ranks to idle ones. A short chunk lies in few pages, so otherwise a
// few ranks would do all the matrix products while the others wait.
void even_out(std::vector<Row>& rows, int num_ranks) {
  const int64_t share = std::max(ceil_div(std::ssize(rows), num_ranks), kMinShareRows);
  std::vector<int64_t> counts(num_ranks);
  for (const Row& row : rows) ++counts[row.owner];
  int taker = 0;
  for (Row& row : rows) {
    if (row.kind > RowKind::taken_over || counts[row.owner] <= share) continue;
    while (counts[taker] >= share) ++taker;
    --counts[std::exchange(row.owner, taker)];
    ++counts[taker];
    row.kind = RowKind::taken_over;
  }
}

// Gives each row its index and buffer offsets, and sizes each rank's blocks. Returns the rows of
// each rank, in order.
std::vector<std::vector<Row*>> place_rows(std::vector<Row>& rows, const HeadShape& heads,
                                          int num_ranks, StepLayout& layout) {
  std::vector<std::vector<Row*>> by_rank(num_ranks);
  for (Row& row : rows) by_rank[row.owner].push_back(&row);
  for (std::vector<Row*>& owned : by_rank) {
    std::ranges::stable_sort(owned, {}, &Row::kind);
    int64_t floats = layout.gathered.total();
    for (size_t i = 0; i < owned.size(); ++i, floats += heads.query_size()) {
      owned[i]->index = static_cast<int32_t>(layout.rows.total() + i);
      owned[i]->query_offset = floats;
    }
    const int64_t queries_end = floats;
    for (Row* row : owned) {
      if (row->kind == RowKind::chunk) continue;
      row->kv_offset = 2 * floats;
      floats += heads.num_kv_heads * heads.kv_row_size();  // a key and a value, of 16-bit words
    }
    layout.travelling_kv.add_at(queries_end, floats - queries_end);
    floats = round_up(floats, 4);  // the kernels load queries 16 bytes at a time
    layout.rows.add(std::ssize(owned));
    layout.gathered.add(floats - layout.gathered.total());
  }
  return by_rank;
}

void add_scored_row(const Row& row, bool is_own, StepLayout& layout) {
  const Admission& admission = row.span->sequence->admission;
  const int64_t index = std::ssize(layout.input.tokens);
  std::vector<ScoredRun>& runs = layout.scored;
  if (runs.empty() || runs.back().sequence != admission.sequence || runs.back().is_own != is_own ||
      runs.back().first_row + std::ssize(runs.back().rows) != index) {
    runs.push_back({admission.sequence, index, is_own});
  }
  runs.back().rows.push_back({admission.settings.sampling, row.position, row.next_token});
}

void add_own_row(const Row& row, const PageLayout& pages, StepLayout& layout) {
  layout.input.positions.push_back(row.position);
  if (row.kind == RowKind::chunk) {
    layout.local_kv_offsets.push_back(
        row.span->sequence->page_row(pages, row.page_index, 0, row.position));
  } else {
    layout.travelling_kv_offsets.push_back(row.kv_offset);
  }
}

void add_group_row(const Row& row, bool is_own, StepLayout& layout) {
  Sequence& sequence = *row.span->sequence;
  const bool samples = row.kind == RowKind::samples;
  if (row.span->span->scores && !samples) add_scored_row(row, is_own, layout);
  if (samples) layout.input.sample_rows.push_back(std::ssize(layout.input.tokens));
  layout.input.tokens.push_back(row.token);
  if (!samples || row.position + 1 + row.span->span->num_drafts != row.span->span->end_position())
    return;
  row.span->first_sample_row = row.index;
  row.span->first_sample_query = row.query_offset;
  sequence.decoder->add_slow_samples(*row.span->span, row.span->drafts, layout.input);
  layout.sampling.push_back(row.span);
}

void add_kv_moves(const Row& row, const PageLayout& pages, StepLayout& layout) {
  const int64_t packed_stride = KvRows::packed({}, pages.row_size).head_stride;
  for (int64_t head = 0; head < pages.num_kv_heads; ++head) {
    layout.travelling_kv_moves.push_back(
        {row.kv_offset + head * packed_stride,
         row.span->sequence->page_row(pages, row.page_index, head, row.position)});
  }
}

void add_to_runs(const Row& row, int32_t own_index) {
  std::vector<RowRun>& runs = row.span->runs;
  if (runs.empty() || runs.back().owner != row.owner ||
      runs.back().first_own_row + runs.back().num_rows != own_index)
    runs.push_back({row.owner, row.position - row.span->span->first_position, own_index, 0});
  ++runs.back().num_rows;
}

void add_pages(SpanLayout& span, int rank, AttentionTables& tables) {
  const std::span<const Page> pages = span.sequence->table.pages();
  span.first_page = std::ssize(tables.pages);
  span.num_shared_here = 0;
  for (size_t i = 0; i < pages.size(); ++i) {
    const int32_t num_tokens =
        std::min(kPageTokens, span.span->end_position() - pages[i].first_position);
    if (pages[i].owner != rank || num_tokens <= 0) continue;
    tables.pages.push_back({span.sequence->page_offsets[i], pages[i].first_position, num_tokens,
                            static_cast<int32_t>(std::ssize(tables.pages) - span.first_page)});
    span.num_shared_here += int{std::cmp_less(i, span.num_shared)};
  }
  span.num_pages = std::ssize(tables.pages) - span.first_page;
}

void add_tail_rows(const SpanLayout& span, std::span<const Row> rows, const HeadShape& heads,
                   AttentionTables& tables) {
  const std::span<const Row> tail = rows.last(span.span->num_tail_rows);
  EvidencePlace place{span.evidence_offset, 0,
                      span.span->num_selecting_rows() * heads.group_size() + 1,
                      span.sequence->options().selector.has_prior()};
  for (const Row& row : tail) {
    const bool selects =
        span.writes_evidence && (&row == &tail.back() || span.span->num_drafts == 0 ||
                                 (&row == &tail.front() && span.span->num_doubtful > 0));
    tables.rows.push_back(
        {row.query_offset, row.index, row.position, selects ? place : EvidencePlace{}});
    if (selects) place.first_line += heads.group_size();
  }
}

// Adds a span's chunk and its tail as two attention groups, with only `owner`'s rows if given.
void add_groups(const SpanLayout& span, std::span<const Row> rows, std::optional<int> owner,
                const HeadShape& heads, AttentionTables& tables) {
  for (const Row& row : rows.first(span.span->num_chunk_rows())) {
    if (owner.value_or(row.owner) == row.owner)
      tables.rows.push_back({row.query_offset, row.index, row.position});
  }
  tables.close_group(span.first_page);
  if (owner && owner != span.sequence->decoding_rank()) return;
  add_tail_rows(span, rows, heads, tables);
  tables.close_group(span.first_page + span.num_shared_here);
}

// Finds tails that share a prefix, so that they can read it once. Sets each span's `num_shared` to
// the longest prefix it shares with another tail, and groups the spans by that prefix's last page.
std::map<PageId, std::vector<SpanLayout*>> find_sharers(std::vector<SpanLayout>& spans) {
  std::map<PageId, std::vector<SpanLayout*>> sharers;
  for (SpanLayout& span : spans) {
    if (span.span->num_tail_rows == 0) continue;
    const PageTable& table = span.sequence->table;
    for (const SpanLayout& other : spans) {
      if (&other == &span || other.span->num_tail_rows == 0) continue;
      span.num_shared = std::max(span.num_shared, table.num_shared_with(other.sequence->table));
    }
    if (span.num_shared > 0) sharers[table.pages()[span.num_shared - 1].id].push_back(&span);
  }
  return sharers;
}

void add_shared_group(const std::vector<SpanLayout*>& sharers, std::span<const Row> all,
                      const HeadShape& heads, StepLayout& layout) {
  const SpanLayout& first = *sharers.front();
  if (first.num_shared_here == 0) return;
  AttentionTables& tables = layout.shared;
  const size_t first_page = tables.pages.size();
  const auto pages = layout.parts.front().pages.begin() + first.first_page;
  tables.pages.insert(tables.pages.end(), pages, pages + first.num_shared_here);
  for (const SpanLayout* span : sharers)
    add_tail_rows(*span, std::ranges::equal_range(all, span, {}, &Row::span), heads, tables);
  tables.close_group(first_page);
}

}  // namespace

int64_t evidence_size(const HeadShape& heads, int64_t num_rows, int64_t num_pages) {
  return num_pages * (num_rows * heads.num_heads + heads.num_kv_heads) * kPageTokens;
}

int layers_per_pass(const DeviceTuning& tuning, int64_t evidence_size, int most) {
  const int64_t layer_bytes = std::max<int64_t>(evidence_size * sizeof(float), 1);
  return static_cast<int>(
      std::clamp<int64_t>(tuning.evidence_bytes_per_pass / layer_bytes, 1, most));
}

std::vector<SequenceTraffic> StepLayout::traffic() const {
  std::vector<SequenceTraffic> all;
  for (const SpanLayout& each : spans) {
    all.push_back({each.span->sequence, each.traffic});
    all.back().traffic.ring_bytes += layer_traffic.ring_bytes * each.span->num_rows / rows.total();
    all.back().traffic.gather_bytes +=
        layer_traffic.gather_bytes * each.span->num_rows / rows.total();
  }
  return all;
}

StepLayout::StepLayout(const Plan& plan, Sequences& sequences, const ModelConfig& config,
                       const RingPlace& place, bool may_relay) {
  const auto& [rank, num_ranks, sharers] = place;
  const PageLayout pages(config);
  for (std::span<const Token> tokens = plan.tokens; const Span& span : plan.spans) {
    spans.push_back(
        {&span, &sequences.at(span.sequence), tokens.first(span.num_rows).last(span.num_drafts)});
    tokens = tokens.subspan(span.num_rows);
  }
  std::vector<Row> all = list_rows(plan, spans);
  even_out(all, num_ranks);
  const std::vector<std::vector<Row*>> by_rank = place_rows(all, config.heads, num_ranks, *this);
  for (int64_t sharer = sharers.first; sharer < sharers.end(); ++sharer) {
    if (sharer == rank) input.first_own_row = std::ssize(input.tokens);
    for (const Row* row : by_rank[sharer]) add_group_row(*row, sharer == rank, *this);
  }
  for (const Row* row : by_rank[rank]) add_own_row(*row, pages, *this);
  for (const Row& row : all) {
    const bool page_is_here = row.span->sequence->table.pages()[row.page_index].owner == rank;
    if (row.kind != RowKind::chunk && page_is_here &&
        row.position >= row.span->span->first_unstored)
      add_kv_moves(row, pages, *this);
    add_to_runs(row, static_cast<int32_t>(row.index - rows.starts[row.owner]));
  }

  const auto by_prefix = find_sharers(spans);
  parts.resize(may_relay && by_prefix.empty() && rows.total() >= num_ranks * kMinRelayedRows
                   ? num_ranks
                   : 1);
  std::span<const Row> rest = all;
  for (SpanLayout& layout : spans) {
    const Span& span = *layout.span;
    const Sequence& sequence = *layout.sequence;
    layout.writes_evidence = span.refreshes && !span.keeps_selection &&
                             Candidates(sequence.options(), span.support_length()).need_scores();
    if (layout.writes_evidence) {
      layout.evidence_offset = evidence_size;
      evidence_size += sfi::evidence_size(config.heads, span.num_selecting_rows(),
                                          sequence.table.most_pages_on_a_rank());
    }
    for (int part = 0; part < std::ssize(parts); ++part) {
      add_pages(layout, rank, parts[part]);
      add_groups(layout, rest.first(span.num_rows),
                 is_relayed() ? std::optional(part) : std::nullopt, config.heads, parts[part]);
    }
    rest = rest.subspan(span.num_rows);
  }
  for (const auto& [last_page, group] : by_prefix)
    add_shared_group(group, all, config.heads, *this);
}

}  // namespace sfi
