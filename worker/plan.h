// What rank 0 and the workers say to each other. A round is a Plan to every rank, then from each
// rank its lost pages, its tokens as they are sampled, and one Report.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "comm/communicator.h"
#include "kernels/sampling_ops.h"
#include "kvstore/cold_reads.h"
#include "kvstore/prefix_index.h"
#include "kvstore/tier_sizes.h"
#include "worker/decoding/logit_edits.h"
#include "worker/options.h"
#include "worker/slow/support_histogram.h"
#include "worker/timeline.h"

namespace sfi {

using SequenceId = int64_t;

struct SequenceSettings {
  SfiOptions options;
  Sampling sampling;
  int32_t max_tokens = 0;
  bool ignore_eos = false;
  Penalties penalties;
  // If it has any, each new selection sends its SupportShares.
  SupportBins support_bins;
};

// What a sequence asks of the ranks' WorkerPlugin.
struct PluginRequest {
  int32_t supplied_tokens = 0;  // whole pages at the prompt's start, which are not prefilled
  int32_t observer = 0;         // which of the plug-in's observers watches it; 0 is none
};

struct Admission {
  SequenceId sequence = 0;
  SequenceSettings settings;
  int32_t decoding_rank = 0;
  int32_t num_working_pages = 0;
  std::vector<LogitEdit> edits;    // before the first token
  std::vector<Token> replayed;     // what it must generate: as before an eviction, or by force
  std::vector<Token> prompt_tail;  // its last tokens, where a banned sequence may begin
  PluginRequest plugin;
};

struct NewPage {
  SequenceId sequence = 0;
  Page page;
  bool is_in_pool = false;  // already, for another sequence
};

// One sequence's rows in a slow step: a prefill chunk, then a tail; either may be empty. The tail
// belongs to the decoding rank, and its last row samples. In exact mode it may end in drafts:
// then every row samples.
struct Span {
  SequenceId sequence = 0;
  // Positions from here to `first_position` came from fast steps, and go to their pages first.
  int32_t first_unstored = 0;
  int32_t first_position = 0;
  int32_t num_rows = 0;
  int32_t num_tail_rows = 0;
  int32_t num_drafts = 0;        // of those
  int32_t num_doubtful = 0;      // drafts that may be rejected, and so do not count as context
  int32_t drafts_wanted = 0;     // from fast steps, after this step
  bool refreshes = false;        // whether the tail chooses a support
  bool keeps_selection = false;  // then only its window moves
  bool scores = false;           // whether rows that do not sample score the prompt's next token
  Token next_token = 0;          // of the prompt, after a span with no tail

  int32_t end_position() const { return first_position + num_rows; }
  int32_t num_chunk_rows() const { return num_rows - num_tail_rows; }
  // These are known before any draft is checked: the rows that choose the support (with drafts, the
  // first and the last), and the tokens that count as cached then.
  int32_t num_selecting_rows() const {
    return num_drafts > 0 ? (num_doubtful > 0 ? 2 : 1) : num_tail_rows;
  }
  int32_t support_length() const { return end_position() - num_doubtful; }
};

// Carried out in the order of its fields.
struct Plan {
  int64_t number = 0;
  std::vector<StoredPage>
      sealed;  // shared pages that the last slow step filled soundly, or used anew
  std::vector<HoldChange> holds;
  std::vector<SequenceId> released;  // with their working sets
  std::vector<Page> freed;
  // Of what the disk still has of freed pages, and of other files.
  std::vector<Erasure> erasures;
  bool last = false;  // the workers store what is left, and return
  std::string task;   // for the ranks' WorkerPlugin, unless it is empty
  std::vector<Admission> admitted;
  std::vector<NewPage> pages;
  bool streams = false;       // whether any rank may have more pages in use than its device holds
  std::vector<Span> spans;    // the slow step
  std::vector<Token> tokens;  // the spans' inputs, drafts included, end to end
  double run_seconds = 0;     // fast steps go on for this long, and for at least one step
  bool traces = false;
};

enum class Finish : uint8_t { none, end_token, length };

struct GeneratedToken {
  SequenceId sequence = 0;
  int32_t position = 0;
  Sampled sampled{};
  bool is_draft = false;  // it comes again, as no draft, if a slow step accepts it

  bool slow = false;          // of the step that produced it, or drafted it
  bool approximated = false;  // part of the context was dropped
  bool next_is_slow = false;
  Finish finish = Finish::none;
};

struct PromptScore {
  SequenceId sequence = 0;
  int32_t position = 0;  // of the token that was scored
  Sampled scored{};
};

// From a sequence's Observer.
struct Observation {
  SequenceId sequence = 0;
  int32_t position = 0;
  std::vector<float> values;
};

struct SupportShares {
  SequenceId sequence = 0;
  int32_t position = 0;  // of the token that the slow step produced
  std::vector<float> by_bin;
};

struct SequenceTraffic {
  SequenceId sequence = 0;
  Traffic traffic;
};

struct Report {
  int64_t plan_number = 0;
  ByTier num_pages, capacity;
  int64_t num_unwritten = 0;  // pages
  double slow_step_seconds = 0;
  double fast_seconds = 0;
  int64_t num_fast_rows = 0;
  ColdReads reads;
  // These answer what the plan asked.
  std::string task_result;
  int64_t num_erased = 0;                // in other files
  std::string error;                     // of the erasure or the task
  std::vector<StoredPage> stored;        // in the first round
  std::vector<SequenceTraffic> traffic;  // for each span
  // By the rank's own clock.
  Clock::time_point began_at, ended_at;
  std::vector<TraceEvent> events;
};

// Whatever the round computed from these is wrong. No later part of it loses any.
using LostPages = std::vector<PageId>;

using WorkerMessage =
    std::variant<std::vector<GeneratedToken>, std::vector<PromptScore>, std::vector<Observation>,
                 std::vector<SupportShares>, LostPages, Report>;

}  // namespace sfi
