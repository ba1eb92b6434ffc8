#pragma once

#include <set>

#include "coordinator/engine/sequence_state.h"

namespace sfi {

// Which pages exist in each rank's pool. The ledger keeps room for all that sequences hold, so a
// pool that is full always has an idle page to give up.
//
// A shared prefix and what follows it go round-robin without a break, since every sequence carries
// on from the rank where its prefix ends.
class PageDirectory {
 public:
  // Pages expire `retention` nanoseconds after their last use.
  PageDirectory(int num_ranks, int64_t pool_pages, int64_t retention)
      : pool_pages_(pool_pages), retention_(retention), num_in_pool_(num_ranks) {}

  const PrefixIndex& prefixes() const { return prefixes_; }

  // What the pools held at the start, in any order.
  void add_stored(std::vector<StoredPage> pages);
  // What sequences hold fits the new size.
  void set_pool_pages(int64_t num_pages);
  // On the fullest rank, working sets included.
  int64_t most_in_use() const;

  // For a sequence with its reservation: takes its prompt's shared pages, and room for its working
  // set.
  void admit(SequenceState& state);
  // Extends its table to `length` tokens.
  void add_pages(SequenceId id, SequenceState& state, int64_t length, Plan& plan);
  void release(SequenceState& state);

  // The shared page that its next row belongs in, if any.
  SharedPage* frontier(const SequenceState& state);
  // Moves it past the rows that others have written.
  void catch_up(SequenceState& state);
  // How many of its next `num_rows` lie before a page that is filled already.
  int64_t rows_to_fill(const SequenceState& state, int64_t num_rows);
  // Of rows from its present length on.
  void note_written(const SequenceState& state, int64_t end);

  // These four deal with lost pages. The first returns those that are not idle.
  std::set<PageId> forget_idle(const LostPages& lost);
  // The highest of those ids among the pages that hold its tokens.
  std::optional<PageId> newest_used(const SequenceState& state, const std::set<PageId>& ids);
  // Adds the shared pages that the span wrote.
  void add_written(const SequenceState& state, const Span& span, std::set<PageId>& ids);
  // Those that are shared start again with no tokens.
  void empty(const std::set<PageId>& ids);

  // Returns how many there were.
  int64_t erase_idle(const Erasure& erasure);
  // Gives the plan the pages that have left their pools since the last call, or been held or
  // released.
  void take_freed(Plan& plan) {
    plan.freed = std::exchange(freed_, {});
    plan.holds = prefixes_.take_changes();
  }
  // And those that were filled, or used anew. Call it before the plan fills more.
  void take_sealed(Plan& plan) { plan.sealed = std::exchange(sealed_, {}); }
  bool has_news() const { return !freed_.empty() || !sealed_.empty(); }

 private:
  int32_t owner_of(const SequenceState& state, int64_t index) const;
  Page new_page(const SequenceState& state, int64_t index);
  void note_use(const SequenceRequest& request);
  void take_room(int rank, int64_t num_pages);
  void free(std::span<const Page> pages);

  int64_t pool_pages_, retention_;
  std::vector<int64_t> num_in_pool_;  // by rank
  PrefixIndex prefixes_;
  std::vector<Page> freed_;
  std::vector<StoredPage> sealed_;
  PageId next_page_ = 0;
};

}  // namespace sfi
