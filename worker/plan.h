// The messages between rank 0 and the workers. In each round, rank 0 sends every rank a Plan. Each
// rank replies with its lost pages, then its tokens as they are sampled, and last a Report.
//
// A page's owner and a decoding rank are ring indexes: see Mesh.
#pragma once

#include <cstdint>
#include <optional>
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
using GrammarId = int64_t;  // 0 is none

struct SequenceSettings {
  SfiOptions options;
  Sampling sampling;
  int32_t max_tokens = 0;
  bool ignore_eos = false;
  Penalties penalties;
  // If there are any bins, the worker sends a histogram after each new selection.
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
  int64_t edits_index = 0;         // in Plan::edits
  std::vector<Token> replayed;     // forced tokens, or those from before an eviction
  std::vector<Token> prompt_tail;  // the prompt's end, where a ban may start to match
  PluginRequest plugin;
  int32_t most_sketched = 0;          // pages of the context that its sketch has room for
  std::vector<int64_t> sketch_pages;  // the ids of those that hold it: see SketchPages
  GrammarId grammar = 0;
  int64_t num_state_pages = 0;    // that its decoding rank takes: see StateLayout
  int64_t num_summary_pages = 0;  // that every rank takes, for a sparse prefill's mean rows
};

// A rank reads a new grammar in the background, and its reports say when it is done.
struct GrammarChange {
  GrammarId added = 0;
  std::string compiled;
  std::vector<GrammarId> dropped;
};

// The decoding rank takes this many pages for a sequence's working set, or with 0 gives them back.
struct WorkingPages {
  SequenceId sequence = 0;
  int32_t count = 0;
};

struct NewPage {
  SequenceId sequence = 0;
  Page page;
  bool is_in_pool = false;  // the page exists already, in the prefix cache
};

// A sequence's state at the end of a prompt's page, and the idle pages that hold a copy of it.
struct SavedState {
  SequenceId sequence = 0;
  int32_t position = 0;
  std::vector<Page> pages;
};

// One sequence's rows in a slow step: a prefill chunk and then a tail, either of which may be
// empty. The decoding rank computes the tail, whose last row samples a token. In exact mode the
// tail may end in drafts to check, and then all of its rows sample.
struct Span {
  SequenceId sequence = 0;
  // Fast steps made the KV from here to `first_position`. The step first copies it to its pages.
  // If this is past `first_position`, the rows before it only bring the sequence's state up to
  // date.
  int32_t first_unstored = 0;
  int32_t first_position = 0;
  int32_t num_rows = 0;
  int32_t num_tail_rows = 0;
  int32_t num_drafts = 0;        // among the tail rows
  int32_t num_doubtful = 0;      // drafts that may be rejected, and so do not count as context
  int32_t drafts_wanted = 0;     // how many tokens fast steps should draft after this step
  bool refreshes = false;        // whether the tail chooses a support
  bool keeps_selection = false;  // the refresh keeps the selection, and moves the window
  bool scores = false;           // whether rows that do not sample score the prompt's next token
  Token next_token = 0;          // the prompt's next token, if the span has no tail

  int32_t end_position() const { return first_position + num_rows; }
  int32_t num_chunk_rows() const { return num_rows - num_tail_rows; }
  // The rows whose attention chooses the support, and the context length that it is chosen for.
  // Neither depends on which drafts are accepted: with drafts, the first and last rows choose.
  int32_t num_selecting_rows() const {
    return num_drafts > 0 ? (num_doubtful > 0 ? 2 : 1) : num_tail_rows;
  }
  int32_t support_length() const { return end_position() - num_doubtful; }
};

// The work of one round. Workers carry it out in the order of these fields.
struct Plan {
  int64_t number = 0;
  // Prefix cache pages that the last slow step filled without a loss, or that were used again.
  std::vector<StoredPage> sealed;
  std::vector<HoldChange> holds;
  std::vector<SequenceId> released;  // sequences to forget, with their working sets
  std::vector<Page> freed;
  // What to erase from the disk: leftovers of freed pages, and pages in other files.
  std::vector<Erasure> erasures;
  bool last = false;  // the workers finish their writes and return
  std::string task;   // for the ranks' WorkerPlugin, unless it is empty
  GrammarChange grammars;
  bool asks_of_grammar = false;  // whether the new one has been read
  std::vector<Admission> admitted;
  std::vector<std::vector<LogitEdit>> edits;  // their biases and penalties at the first token
  std::vector<WorkingPages> working_pages;
  std::vector<NewPage> pages;
  std::vector<SavedState> restored;
  bool streams = false;       // whether any rank may have more pages in use than its device holds
  std::vector<Span> spans;    // the slow step
  std::vector<Token> tokens;  // the spans' inputs, drafts included, end to end
  // A chunk that has a step to itself may stop between two layers, and go on in a later round.
  int32_t first_layer = 0;
  std::optional<int32_t> pauses_at;
  bool is_sparse = false;         // the step is then one such chunk, of whole pages
  std::vector<SavedState> saved;  // in new pages
  double run_seconds = 0;         // fast steps go on for this long, and for at least one step
  bool traces = false;

  Range layers(int32_t num_layers) const {
    return {first_layer, pauses_at.value_or(num_layers) - first_layer};
  }
};

// At a dead end, the sequence's grammar could not go on, and the token is no part of the output.
enum class Finish : uint8_t { none, end_token, length, dead_end };

struct GeneratedToken {
  SequenceId sequence = 0;
  int32_t position = 0;
  Sampled sampled{};
  bool is_draft = false;  // if a slow step accepts the draft, it is sent again as a token

  bool slow = false;          // whether a slow step produced it; false for an accepted draft
  bool approximated = false;  // its step attended to only part of the context
  bool next_is_slow = false;
  Finish finish = Finish::none;
};

struct PromptScore {
  SequenceId sequence = 0;
  int32_t position = 0;  // of the token that was scored
  Sampled scored{};
};

// Values for a sequence's Listener on rank 0: its Observer's, or the histogram of the support that
// was selected with the token at `position`.
struct Observation {
  SequenceId sequence = 0;
  int32_t position = 0;
  std::vector<float> values;
};

struct SequenceTraffic {
  SequenceId sequence = 0;
  Traffic traffic;
};

// The blocks that a sparse prefill's runs read whole, of those that dense attention would.
struct BlockCounts {
  int64_t num_read = 0, num_seen = 0;

  BlockCounts& operator+=(const BlockCounts& other) {
    num_read += other.num_read;
    num_seen += other.num_seen;
    return *this;
  }
  double share() const { return static_cast<double>(num_read) / static_cast<double>(num_seen); }
};

struct Report {
  int64_t plan_number = 0;
  ByTier num_pages, capacity;
  int64_t num_unwritten = 0;  // pages that are still to be written to the disk
  double slow_step_seconds = 0;
  double fast_seconds = 0;
  int64_t num_fast_rows = 0;  // of the group, from its first member alone
  int64_t group_bytes = 0;    // sent to the other members
  ColdReads reads;
  // The results of the plan's task and erasures.
  std::string task_result;
  bool is_reading_grammar = false;
  int64_t num_erased = 0;                // pages erased from files outside the pool
  std::string error;                     // why the erasure or the task failed
  std::vector<StoredPage> stored;        // the pages found on disk, in the first report only
  std::vector<SequenceTraffic> traffic;  // for each span
  BlockCounts blocks;
  // These times are by the rank's own clock.
  Clock::time_point began_at, ended_at;
  std::vector<TraceEvent> events;
};

// Pages that a rank found damaged or could not store. Whatever the round computed from them is
// wrong. A rank sends this once in each round, after it has read all the pages that it needs.
using LostPages = std::vector<PageId>;

using WorkerMessage = std::variant<std::vector<GeneratedToken>, std::vector<PromptScore>,
                                   std::vector<Observation>, LostPages, Report>;

}  // namespace sfi
