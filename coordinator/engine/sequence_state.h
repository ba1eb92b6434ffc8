// A sequence as the scheduler sees it.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "coordinator/engine/drafter.h"
#include "coordinator/engine/page_ledger.h"
#include "kvstore/prefix_index.h"
#include "worker/plan.h"
#include "worker/working_set.h"

namespace sfi {

// Requests up to this long are not kept waiting by longer ones.
inline constexpr int64_t kShortTokens = 2048;

// Who asks. Places are shared between tenants, then between a tenant's jobs and its other requests,
// then between requests.
struct Party {
  Tenant tenant{};
  bool is_job = false;
  std::optional<SequenceId> request;  // the id of its first sequence; the engine sets it
};

struct SequenceRequest {
  std::vector<Token> prompt;
  SequenceSettings settings;
  std::vector<LogitEdit> edits;  // before the first token
  PageNames names;               // of the pages that it may share with others
  Party party;
  bool stays_in_memory = false;   // none of its KV goes to the disk
  int64_t retention = INT64_MAX;  // of its pages, in nanoseconds, if less than the server's
  bool scores_prompt = false;     // with the sampling's log-probabilities
  // Its first token waits until all that run have been prefilled, so that a batch decodes in step.
  bool starts_with_others = false;
  std::vector<Token> forced;  // the tokens that it must generate, whatever the model prefers
  MakeDrafter make_drafter;   // in exact mode; if empty, it gets a DraftPolicy
  PluginRequest plugin;

  int64_t prompt_end() const { return std::ssize(prompt); }
  int64_t longest() const { return prompt_end() + settings.max_tokens; }
};

// What an admission has built, and an eviction gives up.
struct Residence {
  Reservation reservation;
  int64_t num_pages = 0;        // in its table
  std::vector<Page> own_pages;  // those after its shared ones
  int32_t stored = 0;           // tokens whose KV is in pages
  int32_t length = 0;           // tokens whose KV is anywhere
  int32_t num_steps = 0;  // that sampled; fewer than the tokens generated, while it replays them
  bool slow_step_due = false;
  bool lacks_pages = false;  // for that step
  int64_t last_plan = -1;    // that had rows of it

  // In exact mode. Drafts count in no length.
  std::vector<Token> drafts;
  int32_t drafts_wanted = 0;                  // after its next slow step, or its last
  int32_t num_checked = 0, num_accepted = 0;  // in its last
  std::optional<int32_t> selected_at;         // its length when the Selector last ran
};

struct SequenceState : Residence {
  SequenceRequest request;
  std::vector<Token> generated;
  std::unique_ptr<Drafter> drafter;  // in exact mode
  int64_t num_prefilled = 0;         // rows of its own, before its first token
  int32_t num_losses = 0;            // of its pages, since it last got further
  int32_t furthest_at_loss = 0;
  // While it is queued: the last id to be admitted ahead of it, short requests aside.
  std::optional<SequenceId> last_to_pass;

  const SfiOptions& options() const { return request.settings.options; }
  bool is_short() const { return request.prompt_end() + std::ssize(generated) <= kShortTokens; }
  int64_t rows_left() const { return request.prompt_end() - length; }
  bool is_prefilling() const { return rows_left() > 0; }
  // Rows of its next span that samples.
  int32_t num_tail_rows() const {
    if (!is_prefilling()) return 1 + static_cast<int32_t>(drafts.size());
    return static_cast<int32_t>(
        std::min<int64_t>(rows_left(), options().mode == Mode::dense ? 1 : options().prompt_rows));
  }
  int64_t chunk_rows_left() const { return std::max<int64_t>(rows_left() - num_tail_rows(), 0); }
  // The step that checks the drafts adds a token of its own, which must fit in `max_tokens` too.
  void settle_drafts() {
    drafter->propose({request.prompt, std::span(generated).first(num_steps)}, drafts);
    const int32_t room =
        std::min(options().max_drafts(), request.settings.max_tokens - num_steps - 1);
    drafts.resize(std::min<size_t>(drafts.size(), room));
  }
  bool takes_fast_steps() const { return options().mode == Mode::sfi || drafts_wanted > 0; }
  // Exact mode may find that drafts never pay, and a request that maps its support still needs one.
  bool owes_histogram() const {
    return options().mode == Mode::exact && request.settings.support_bins.count > 0 &&
           Candidates(options(), static_cast<int32_t>(request.prompt_end()) + num_steps)
               .need_scores() &&
           (!selected_at || length - *selected_at >= options().min_gap);
  }
  // No support is needed after the last token.
  bool refreshes() const {
    return (takes_fast_steps() || owes_histogram()) && num_steps + 1 < request.settings.max_tokens;
  }
  // Spans may be a few tokens long, and a support that still drafts well outlasts them.
  bool keeps_selection() const {
    return !drafts.empty() && selected_at && length - *selected_at < options().min_gap &&
           (num_accepted > 0 || num_checked == 0) && !drafter->is_always_right();
  }
  // Whether the rows that it prefills next are `other`'s too.
  bool prefills_with(const SequenceState& other) const {
    const size_t index = length / kPageTokens;
    const std::vector<Digest>& own = request.names.pages;
    const std::vector<Digest>& theirs = other.request.names.pages;
    return index < std::min(own.size(), theirs.size()) && own[index] == theirs[index];
  }
  bool scores_prompt() const { return request.scores_prompt && generated.empty(); }
};

// Ids are in order of arrival.
using SequenceStates = std::map<SequenceId, SequenceState>;

}  // namespace sfi
