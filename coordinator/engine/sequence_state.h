// A sequence as the scheduler sees it.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "coordinator/engine/drafter.h"
#include "coordinator/engine/page_ledger.h"
#include "kvstore/prefix_index.h"
#include "text/grammar/grammar.h"
#include "worker/plan.h"
#include "worker/working_set.h"

namespace sfi {

// Requests up to this long are not kept waiting by longer ones.
inline constexpr int64_t kShortTokens = 2048;

// Who made a request. The places for running sequences are shared fairly between tenants, then
// between a tenant's jobs and its other requests, and then between requests.
struct Party {
  Tenant tenant{};
  bool is_job = false;
  std::optional<SequenceId> request;  // the id of its first sequence; the engine sets it
};

// A grammar that every rank has, for as long as this object lives.
struct SharedGrammar {
  GrammarId id;
  Grammar grammar;
};

struct SequenceRequest {
  std::vector<Token> prompt;
  SequenceSettings settings;
  // The biases and penalties at the first token.
  SharedEdits edits = std::make_shared<std::vector<LogitEdit>>();
  PageNames names;  // the prefix cache's keys for the prompt's pages
  Party party;
  bool stays_in_memory = false;   // none of its KV goes to the disk
  int64_t retention = INT64_MAX;  // of its pages, in nanoseconds, if less than the server's
  bool scores_prompt = false;     // return log-probabilities of the prompt's tokens
  // Holds back the first token until all running prefills end, so that a batch decodes in step.
  bool starts_with_others = false;
  std::vector<Token> forced;  // the tokens that it must generate, whatever the model prefers
  MakeDrafter make_drafter;   // in exact mode; if empty, it gets a DraftPolicy
  PluginRequest plugin;
  int32_t most_sketched = 0;  // pages of its context; the engine sets it
  std::shared_ptr<const SharedGrammar> grammar;
  Range sparse_rows;  // whole pages of the prompt; the engine sets it

  int64_t prompt_end() const { return std::ssize(prompt); }
  int64_t longest() const { return prompt_end() + settings.max_tokens; }
};

// A chunk that has gone through only the first layers.
struct PausedChunk {
  int32_t num_rows = 0;
  int32_t next_layer = 0;
  int64_t num_borrowed = 0;  // pages by which it has raised the reservation's `num_written_pages`
};

// The part of a sequence's state that is built after admission and reset by an eviction.
struct Residence {
  Reservation reservation;
  int64_t num_working_pages = 0;      // that it holds now: all that are reserved, or none
  int64_t num_pages = 0;              // in its page table
  std::vector<Page> own_pages;        // the pages after its shared prefix
  std::vector<int64_t> sketch_pages;  // their ids
  int32_t stored = 0;                 // tokens whose KV is in pages
  // Tokens whose KV is in pages or in the working set, and that its state has taken in. So this is
  // less than `stored` while it goes from a saved state through pages that were cached.
  int32_t length = 0;
  int32_t num_steps = 0;  // tokens sampled since admission; lags `generated` during a replay
  bool slow_step_due = false;
  bool lacks_pages = false;           // the slow step that is due must wait for pages
  int64_t last_plan = -1;             // the last plan that had rows of this sequence
  std::optional<PausedChunk> paused;  // it starts at `length`

  // The rest is mostly for exact mode. `length` does not count drafts that await their check.
  std::vector<Token> drafts;
  bool drafts_are_copied = false;             // and not made by fast steps
  int32_t drafts_wanted = 0;                  // how many to draft after a slow step
  int32_t num_checked = 0, num_accepted = 0;  // drafts in its last slow step
  std::optional<int32_t> selected_at;         // its length when the Selector last ran
};

struct SequenceState : Residence {
  SequenceRequest request;
  std::vector<Token> generated;
  std::unique_ptr<Drafter> drafter;  // in exact mode
  int64_t num_prefilled = 0;         // prompt rows that it computed itself
  int32_t num_losses = 0;            // losses of its pages since it last made progress
  int32_t furthest_at_loss = 0;
  double read_factor = 1;  // of its sparse rows: the share that they read, over the usual one
  // While the sequence waits for memory: the last id, short requests aside, that may overtake it.
  std::optional<SequenceId> last_to_pass;

  const SfiOptions& options() const { return request.settings.options; }
  bool is_short() const { return request.prompt_end() + std::ssize(generated) <= kShortTokens; }
  int64_t rows_left() const { return request.prompt_end() - length; }
  bool is_prefilling() const { return rows_left() > 0; }
  // The end of the rows that any layer has taken in.
  int32_t reached() const { return length + (paused ? paused->num_rows : 0); }
  bool is_sparse_now() const { return request.sparse_rows.holds(length); }
  // The most rows of its next chunk, which are all sparse or all dense.
  int64_t rows_of_one_kind() const {
    const Range& sparse = request.sparse_rows;
    if (length < sparse.first) return sparse.first - length;
    return is_sparse_now() ? sparse.end() - length : chunk_rows_left();
  }
  // The number of tail rows in the sequence's next span that samples a token.
  int32_t num_tail_rows() const {
    if (!is_prefilling()) return 1 + static_cast<int32_t>(drafts.size());
    return static_cast<int32_t>(
        std::min<int64_t>(rows_left(), options().mode == Mode::dense ? 1 : options().prompt_rows));
  }
  int64_t chunk_rows_left() const { return std::max<int64_t>(rows_left() - num_tail_rows(), 0); }
  bool takes_fast_steps() const { return options().mode == Mode::sfi || drafts_wanted > 0; }
  // Otherwise it has one only while fast steps draft for it.
  bool always_has_working_set() const {
    return options().mode == Mode::sfi ||
           (drafter && (request.settings.support_bins.count > 0 || drafter->is_always_right()));
  }
  // A request for support histograms needs selections even if exact mode decides not to draft.
  bool owes_histogram() const {
    return options().mode == Mode::exact && request.settings.support_bins.count > 0 &&
           Candidates(options(), static_cast<int32_t>(request.prompt_end()) + num_steps)
               .need_scores() &&
           (!selected_at || length - *selected_at >= options().min_gap);
  }
  // Whether the next slow step refreshes the support. None is needed after the last token.
  bool refreshes() const {
    return (takes_fast_steps() || owes_histogram()) && num_steps + 1 < request.settings.max_tokens;
  }
  // Whether to skip the Selector. Exact mode's slow steps may be only a few tokens apart, so a
  // recent selection is kept while its drafts are being accepted.
  bool keeps_selection() const {
    return refreshes() && !drafts.empty() && selected_at &&
           length - *selected_at < options().min_gap && (num_accepted > 0 || num_checked == 0) &&
           !drafter->is_always_right();
  }
  // Whether the next page that this sequence prefills is shared with `other`.
  bool prefills_with(const SequenceState& other) const {
    const size_t index = length / kPageTokens;
    const std::vector<Digest>& own = request.names.pages;
    const std::vector<Digest>& theirs = other.request.names.pages;
    return index < std::min(own.size(), theirs.size()) && own[index] == theirs[index];
  }
  // The tokens of the pages that both prompts begin with, which a step reads once for both. A
  // page's name covers all that precedes it.
  int64_t tokens_shared_with(const SequenceState& other) const {
    const std::vector<Digest>& own = request.names.pages;
    const std::vector<Digest>& theirs = other.request.names.pages;
    if (own.empty() || theirs.empty() || own[0] != theirs[0]) return 0;
    const auto end = std::ranges::partition_point(own, [&](const Digest& name) {
      const size_t index = &name - own.data();
      return index < theirs.size() && name == theirs[index];
    });
    return (end - own.begin()) * kPageTokens;
  }
  bool scores_prompt() const { return request.scores_prompt && generated.empty(); }
};

// Ids are in order of arrival.
using SequenceStates = std::map<SequenceId, SequenceState>;

}  // namespace sfi
