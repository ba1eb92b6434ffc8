#include "worker/working_set.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/parallel.h"

namespace sfi {

Candidates::Candidates(const SfiOptions& options, int32_t length)
    : first(std::min(options.sink, length)),
      end(std::max(first, length - options.recent)),
      num_kept(std::min(options.budget, end - first)) {}

std::vector<WorkingSet::Changes> WorkingSet::refresh(const Candidates& candidates, int32_t length,
                                                     int32_t num_later, const Range& lists,
                                                     std::span<const int32_t> selected) {
  const int32_t window_start = candidates.first + candidates.num_kept;
  const int32_t size = window_start + length - candidates.end;
  std::vector<Changes> changes(lists.count);
  parallel_for(num_threads_, lists.count, [&](int64_t list, int) {
    std::vector<int32_t> support(size);
    std::iota(support.begin(), support.begin() + window_start, 0);
    std::iota(support.begin() + window_start, support.end(), candidates.end);
    if (candidates.need_scores()) {
      std::ranges::copy(selected.subspan(list * candidates.num_kept, candidates.num_kept),
                        support.begin() + candidates.first);
    }
    changes[list] = refresh_list(entries_[lists.first + list], support);
    for (int32_t i = 0; i < num_later; ++i) changes[list].missing.push_back({length + i, size + i});
  });
  if (lists.end() < std::ssize(entries_)) return changes;
  support_size_ = size;
  length_ = length;
  num_appended_ = num_later;
  is_in_order_ = false;
  return changes;
}

int32_t WorkingSet::refresh_in_order(const Candidates& candidates, int32_t length,
                                     int32_t num_later, bool keeps_selection) {
  const int32_t window_start = candidates.first + candidates.num_kept;
  for (std::vector<Entry>& held : entries_) held.clear();
  support_size_ = window_start + length - candidates.end;
  length_ = length;
  num_appended_ = num_later;
  return std::exchange(is_in_order_, true) && keeps_selection ? window_start : 0;
}

// Rows that the set already holds keep their slots, unless those now lie past its end.
WorkingSet::Changes WorkingSet::refresh_list(std::vector<Entry>& held,
                                             const std::vector<int32_t>& support) const {
  constexpr int32_t kNoSlot = INT32_MAX;
  const auto size = static_cast<int32_t>(support.size());
  for (int32_t i = 0; i < num_appended_; ++i) held.push_back({length_ + i, support_size_ + i});

  // Which list is ahead is unpredictable, so this merge avoids branches.
  std::vector<Entry> entries(size, {0, kNoSlot});
  for (size_t i = 0, j = 0; i < support.size() && j < held.size();) {
    const int32_t wanted = support[i];
    const int32_t found = held[j].position;
    entries[i].slot = wanted == found ? held[j].slot : kNoSlot;
    i += size_t{wanted <= found};
    j += size_t{found <= wanted};
  }
  std::vector<uint8_t> taken(size + 1);
  for (const Entry& entry : entries) taken[std::min(entry.slot, size)] = 1;
  std::vector<int32_t> free_slots(size + 1);
  for (int32_t slot = 0, count = 0; slot < size; ++slot) {
    free_slots[count] = slot;
    count += 1 - taken[slot];
  }

  Changes changes;
  auto free_slot = free_slots.begin();
  for (int32_t i = 0; i < size; ++i) {
    Entry& entry = entries[i];
    entry.position = support[i];
    if (entry.slot < size) continue;
    const int32_t before = std::exchange(entry.slot, *free_slot++);
    if (before == kNoSlot) {
      changes.missing.push_back(entry);
    } else {
      changes.relocations.push_back({before, entry.slot});
    }
  }
  held = std::move(entries);
  return changes;
}

}  // namespace sfi
