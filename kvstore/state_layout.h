// How a sequence's state, that of its windowed or DeltaNet layers, lies in pages of the pool.
#pragma once

#include "kvstore/page_layout.h"

namespace sfi {

// A window is a ring of slots. Each holds the KV of one page's positions for all windowed layers,
// in `slot_pages` pages of the usual layout. A DeltaNet state is one piece for each layer and value
// head, as many to a page as fit.
//
// A state can be saved at the end of any full page of a prompt, as a copy of these pages.
struct StateLayout {
  int64_t num_slots = 0, slot_pages = 0;
  int64_t pieces_per_page = 1, delta_pages = 0;

  StateLayout() = default;
  // Throws InputError if the state cannot be laid out so.
  explicit StateLayout(const ModelConfig& config);

  bool is_empty() const { return num_slots + delta_pages == 0; }
  // Of a running sequence that grows to `length`. Fast steps draft on a copy of a DeltaNet state.
  int64_t live_pages(int64_t length, bool drafts) const {
    return (drafts ? 2 : 1) * delta_pages +
           std::min(num_slots, ceil_div(length, kPageTokens)) * slot_pages;
  }
  // The slot that holds a position. One slot more than a window needs lets a step write a whole
  // page, or drafts that may be rejected, while the window before it is still there.
  int64_t slot_of(int64_t position) const { return position / kPageTokens % num_slots; }
  int64_t saved_slots(int64_t position) const {
    return std::clamp<int64_t>(num_slots - 1, 0, position / kPageTokens);
  }
  int64_t saved_pages(int64_t position) const {
    return delta_pages + saved_slots(position) * slot_pages;
  }
  // The tokens of a prompt from one saved state to the next.
  int64_t interval() const;
};

}  // namespace sfi
