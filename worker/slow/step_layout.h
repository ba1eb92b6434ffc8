// Who owns each row of a slow step, and where its tensors lie. Every rank works this out from the
// plan, and gets the same answer.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "worker/attention_tables.h"
#include "worker/forward.h"
#include "worker/sequence.h"

namespace sfi {

// Fewer rows would leave a rank's matrix products bound by reading the weights.
inline constexpr int64_t kMinShareRows = 16;

// One span's part in the step, on this rank.
struct SpanLayout {
  const Span* span;
  Sequence* sequence;
  std::span<const Token> drafts;          // within the plan's tokens
  int64_t first_page = 0, num_pages = 0;  // in the attention tables
  // Leading pages that its tail reads together with others', on all ranks and on this one.
  int64_t num_shared = 0, num_shared_here = 0;
  bool writes_evidence = false;
  int64_t evidence_offset = 0;  // within one layer's evidence
  // Its first row that samples: among all rows, and its query in the gathered buffer.
  int64_t first_sample_row = 0, first_sample_query = 0;
  Traffic traffic;  // that this rank has sent for it alone
};

// Neighbouring rows of this rank that score their prompt's next tokens.
struct ScoredRun {
  SequenceId sequence;
  int64_t first_row;
  std::vector<SampleRow> rows;
};

// A rank's rows are the chunk rows of its own pages, then those that it takes over from busier
// ranks, then its tail rows, with those that sample last. Its block of the gathered buffer holds
// its rows' queries, then the keys and values of all but the first kind, which travel.
struct StepLayout {
  StepLayout(const Plan& plan, Sequences& sequences, const ModelConfig& config, int rank,
             int num_ranks, bool may_relay);

  bool is_relayed() const { return parts.size() > 1; }
  // By span, with a share of `attention_bytes` for each row.
  std::vector<SequenceTraffic> traffic() const;

  std::vector<SpanLayout> spans;
  Blocks rows;
  Blocks gathered;       // in floats
  Blocks travelling_kv;  // within those
  // One attention call for all rows, or in a step that is relayed, one for each rank's. They all
  // list the same pages.
  std::vector<AttentionTables> parts;
  AttentionTables shared;  // merged into the results; a step that has any is not relayed

  Forward::Input input;
  std::vector<ScoredRun> scored;
  std::vector<SpanLayout*>
      sampling;  // in the order of input.samples; each has one, and one for each draft
  std::vector<int64_t> local_kv_offsets;       // in the pool
  std::vector<int64_t> travelling_kv_offsets;  // in the gathered buffer, as bf16
  std::vector<KvMove> travelling_kv_moves;     // from there to this rank's pages

  // Floats of evidence for one layer; the same on every rank.
  int64_t evidence_size = 0;
  int64_t attention_bytes = 0;  // that this rank has sent round the ring
};

// The share of `evidence_size` for a tail of `num_rows` whose fullest rank holds `num_pages`.
int64_t evidence_size(const HeadShape& heads, int64_t num_rows, int64_t num_pages);

// How many layers the Selector takes at a time, when each has `evidence_size` floats.
int layers_per_pass(const Device& device, int64_t evidence_size, int most);

}  // namespace sfi
