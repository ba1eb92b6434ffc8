#pragma once

#include <set>

#include "coordinator/engine/sequence_state.h"

namespace sfi {

// Tracks which pages exist in each rank's pool, the prefix cache included. PageLedger reserves room
// for everything that sequences hold, so a full pool always has an idle page to evict.
//
// A sequence's pages go round-robin over the ranks without a break, because its own pages start at
// the rank after the one where its shared prefix ends.
class PageDirectory {
 public:
  // Pages expire `retention` nanoseconds after their last use.
  PageDirectory(int num_ranks, int64_t pool_pages, int64_t retention, const StateLayout& state)
      : pool_pages_(pool_pages), retention_(retention), state_(state), num_in_pool_(num_ranks) {}

  const PrefixIndex& prefixes() const { return prefixes_; }

  // Adds the pages that the ranks found on disk at start-up, in any order.
  void add_stored(std::vector<StoredPage> pages);
  // Evicts idle pages to fit the new size. The pages that sequences hold must fit it already.
  void set_pool_pages(int64_t num_pages);
  // The pages that are not idle on the fullest rank, working sets included.
  int64_t most_in_use() const;

  // Takes the shared pages of the prompt, and those of its state and its summaries. The
  // reservation must be set.
  void admit(SequenceState& state);
  // Takes the pages that are reserved for the working set, or gives them back, if need be.
  void hold_working_set(SequenceId id, SequenceState& state, bool holds, Plan& plan);
  // Counts more pages in a rank's pool, or fewer, and evicts idle ones to make room.
  void take_room(int rank, int64_t num_pages);
  // Extends the sequence's page table to cover `length` tokens, and lists the new pages in `plan`.
  void add_pages(SequenceId id, SequenceState& state, int64_t length, Plan& plan);
  // Before `release` of a sequence that has ended: moves its own full pages to the prefix cache, so
  // that the next turn of a chat need not prefill the answer. A job's pages are not stored until
  // `note_use` is called for them.
  AnswerPages keep_answer(SequenceState& state);
  void note_use(std::span<const Digest> names, const PageUse& use);
  void release(SequenceState& state);

  // The shared page that the sequence's next row belongs in, or null if that page is not shared.
  SharedPage* frontier(const SequenceState& state);
  // The first position, from the sequence's length on, that is not in the prefix cache already.
  int32_t first_unfilled(const SequenceState& state);
  // How many of the sequence's next `num_rows` come before a later page that already has rows in
  // it.
  int64_t rows_to_fill(const SequenceState& state, int64_t num_rows);
  // Marks the shared pages as filled from what the sequence has stored up to `end`.
  void note_written(const SequenceState& state, int64_t end);

  // The next three are for saved states, whose pages are always idle. This one gives the last
  // position up to `stored` that has one, or else the sequence's length.
  int32_t last_saved(const SequenceState& state);
  // Records a use of the state at `position`, and returns those of its pages that are there.
  std::vector<Page> use_state(const SequenceState& state, int64_t position);
  // Returns the new pages, or none if the state is there already or there is no room beside `kept`.
  std::vector<Page> add_state(const SequenceState& state, int32_t position,
                              std::span<const Page> kept);

  // The next four recover from lost pages. This one drops the idle ones, and returns the others.
  std::set<PageId> forget_idle(const LostPages& lost);
  // The highest of `ids` among the pages that hold the sequence's tokens, if there is any.
  std::optional<PageId> newest_used(const SequenceState& state, const std::set<PageId>& ids);
  // Adds to `ids` the shared pages that `span` wrote.
  void add_written(const SequenceState& state, const Span& span, std::set<PageId>& ids);
  // Replaces each shared page among `ids` with an empty one, to be filled again.
  void empty(const std::set<PageId>& ids);

  // Returns the number of pages erased.
  int64_t erase_idle(const Erasure& erasure);
  // Moves into `plan` the pages that were freed, held or released since the last call.
  void take_freed(Plan& plan) {
    plan.freed = std::exchange(freed_, {});
    plan.holds = prefixes_.take_changes();
  }
  // Moves into `plan` the pages that were filled or used again. Call it before the plan fills more.
  void take_sealed(Plan& plan) { plan.sealed = std::exchange(sealed_, {}); }
  bool has_news() const { return !freed_.empty() || !sealed_.empty(); }

 private:
  int32_t owner_of(const SequenceState& state, int64_t index) const;
  Page new_page(const SequenceState& state, int64_t index);
  PageUse use_by(const SequenceRequest& request) const;
  void free(std::span<const Page> pages);
  // Empty unless the first of its pages is there.
  std::vector<Digest> find_state(const SequenceState& state, int64_t position);
  bool has_state(const SequenceState& state, int64_t position);

  int64_t pool_pages_, retention_;
  StateLayout state_;
  std::vector<int64_t> num_in_pool_;  // by rank
  PrefixIndex prefixes_;
  std::vector<Page> freed_;
  std::vector<StoredPage> sealed_;
  PageId next_page_ = 0;
};

}  // namespace sfi
