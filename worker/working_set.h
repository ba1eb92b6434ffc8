#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "worker/options.h"

namespace sfi {

// A range of layers, or of lists.
struct Range {
  int64_t first = 0, count = 0;

  int64_t end() const { return first + count; }
  Range times(int64_t factor) const { return {first * factor, count * factor}; }
};

// The positions that the Selector chooses among in a context of `length` tokens: all but the sink
// and the recent window. It keeps `num_kept` of them.
struct Candidates {
  int32_t first, end;
  int32_t num_kept;

  Candidates(const SfiOptions& options, int32_t length);
  int32_t count() const { return end - first; }
  bool drops_some() const { return num_kept < count(); }
  bool need_scores() const { return drops_some() && num_kept > 0; }
};

// The index of a working set: which position each slot holds, for each list (a layer and KV head).
// Every list fills slots 0 to size(), each in its own order. The KV itself is in the page pool.
class WorkingSet {
 public:
  struct Entry {
    int32_t position, slot;
  };
  struct Relocation {
    int32_t from_slot, to_slot;
  };
  // What must be copied for one list. The relocations come first.
  struct Changes {
    std::vector<Relocation> relocations;
    std::vector<Entry> missing;  // in order of position
  };

  explicit WorkingSet(int64_t num_lists, int num_threads = 1)
      : num_threads_(num_threads), entries_(num_lists) {}

  int32_t size() const { return support_size_ + num_appended_; }
  bool is_approximate() const { return support_size_ < length_; }

  // Takes the slot for a fast step's token, the same in every list.
  int32_t append() { return support_size_ + num_appended_++; }
  // Gives back the slots that were taken for `position` and later ones.
  void cut_at(int32_t position) {
    num_appended_ = std::clamp(position - length_, 0, num_appended_);
  }
  // The slot that `append` gave to `position`.
  int32_t appended_slot(int32_t position) const { return support_size_ + position - length_; }

  // Changes `lists` to the support for a context of `length` tokens, followed by `num_later` more
  // rows from the pages, and returns the copies needed. Call it for the lists in order; the last
  // call completes the refresh. `selected` is [lists][num_kept], ascending, and is read only if
  // `candidates.need_scores()`.
  std::vector<Changes> refresh(const Candidates& candidates, int32_t length, int32_t num_later,
                               const Range& lists, std::span<const int32_t> selected);
  // Refreshes all lists at once, laying each out in order of position. Returns the first slot from
  // which the caller must copy all rows again.
  int32_t refresh_in_order(const Candidates& candidates, int32_t length, int32_t num_later,
                           bool keeps_selection);

 private:
  Changes refresh_list(std::vector<Entry>& held, const std::vector<int32_t>& support) const;

  int num_threads_;
  std::vector<std::vector<Entry>> entries_;  // in order of position, without those appended
  int32_t support_size_ = 0;
  int32_t length_ = 0;  // the context's length at the last refresh
  int32_t num_appended_ = 0;
  bool is_in_order_ = false;  // if set, `entries_` is empty, and `refresh` copies all rows
};

}  // namespace sfi
