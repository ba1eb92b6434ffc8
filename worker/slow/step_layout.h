// Who owns each row of a slow step, and where its tensors lie. Every rank works this out from the
// plan, and gets the same answer.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "worker/attention_tables.h"
#include "worker/forward.h"
#include "worker/sequence.h"

namespace sfi {

// Rows are not spread more thinly than this per rank, since reading the weights would dominate.
inline constexpr int64_t kMinShareRows = 16;

// Rows that follow each other both in a span and among their owner's rows.
struct RowRun {
  int owner;
  int32_t first_in_span, first_own_row, num_rows;
};

// One span's part in the step, on this rank.
struct SpanLayout {
  const Span* span;
  Sequence* sequence;
  std::span<const Token> drafts;          // within the plan's tokens
  int64_t first_page = 0, num_pages = 0;  // in the attention tables
  // Pages of a prefix that this tail reads together with other tails: in all, and on this rank.
  int64_t num_shared = 0, num_shared_here = 0;
  bool writes_evidence = false;
  int64_t evidence_offset = 0;  // within one layer's evidence
  // The span's first sampling row: its index among all rows, and its query's offset in `gathered`.
  int64_t first_sample_row = 0, first_sample_query = 0;
  Traffic traffic;  // what this rank has sent for this span alone
  std::vector<RowRun> runs;
};

// Consecutive rows of this group that give log-probabilities of prompt tokens.
struct ScoredRun {
  SequenceId sequence;
  int64_t first_row;
  bool is_own;  // whether they are this rank's rows
  std::vector<SampleRow> rows;
};

// Where a rank stands in its ring.
struct RingPlace {
  int rank, num_ranks;
  Range sharers;  // the ranks whose rows go through its group's MLPs, itself among them
};

// A rank's rows are, in order: the chunk rows of its own pages, chunk rows taken over from busier
// ranks or whose KV is stored already, and its tail rows, with those that sample last. Its block of
// the gathered buffer holds the rows' queries, and then the "travelling" KV: that of the last two
// kinds of row, whose pages may be on other ranks.
struct StepLayout {
  StepLayout(const Plan& plan, Sequences& sequences, const ModelConfig& config,
             const RingPlace& place, bool may_relay);

  bool is_relayed() const { return parts.size() > 1; }
  // The bytes sent for each span, with `layer_traffic` divided in proportion to rows.
  std::vector<SequenceTraffic> traffic() const;

  std::vector<SpanLayout> spans;
  Blocks rows;
  Blocks gathered;       // in floats
  Blocks travelling_kv;  // the KV's place within each block of `gathered`
  // The tables of the attention calls: one for all rows, or in a relayed step one for each rank's
  // rows. They all list the same pages.
  std::vector<AttentionTables> parts;
  AttentionTables shared;  // attention over shared prefixes; empty in a relayed step

  Forward::Input input;  // the rows of all sharers, one rank after another
  std::vector<ScoredRun> scored;
  std::vector<SpanLayout*>
      sampling;  // those that sample in this group, in the order of `input.samples`
  std::vector<int64_t> local_kv_offsets;       // in the pool
  std::vector<int64_t> travelling_kv_offsets;  // in the gathered buffer, as bf16
  std::vector<KvMove> travelling_kv_moves;     // from there to this rank's pages

  // Floats of evidence (attention logits for the Selector) in one layer; the same on every rank.
  int64_t evidence_size = 0;
  Traffic layer_traffic;  // what this rank has sent for the layers' mixers
};

// Floats of evidence in one layer, for `num_rows` selecting rows and a rank's `num_pages`.
int64_t evidence_size(const HeadShape& heads, int64_t num_rows, int64_t num_pages);

// How many layers the Selector takes at a time, when each has `evidence_size` floats.
int layers_per_pass(const DeviceTuning& tuning, int64_t evidence_size, int most);

}  // namespace sfi
