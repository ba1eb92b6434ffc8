// The operations that work out which rows a working set needs, and where each is copied from.
#pragma once

#include "kernels/selector_ops.h"

namespace sfi {

// Where a page of the context lies. Its offset means something only on its owner.
struct PagePlace {
  int64_t offset;
  int64_t owner;
};

// What a slot of a working set needs at a refresh: nothing, a position's row from its page, or the
// row in another slot.
struct RowSource {
  int32_t code;

  static constexpr RowSource none() { return {-1}; }
  static constexpr RowSource of_position(int32_t position) { return {position}; }
  static constexpr RowSource of_slot(int32_t slot) { return {-2 - slot}; }
  constexpr bool is_none() const { return code == -1; }
  constexpr int32_t position() const { return code; }
  constexpr int32_t slot() const { return -2 - code; }
  // Rows are grouped by route: the rank that owns their page, or `num_ranks` for another slot.
  // Returns -1 if no row is needed.
  constexpr int route(DeviceSpan<const PagePlace> pages, int num_ranks) const {
    if (code >= 0) return static_cast<int>(pages.address()[code / kPageTokens].owner);
    return is_none() ? -1 : num_ranks;
  }
  bool operator==(const RowSource&) const = default;
};

// How a working set's slots are filled. The same in every list.
struct SlotCounts {
  int32_t num_support = 0;
  int32_t length = 0;        // of the context when that support was chosen
  int32_t num_appended = 0;  // slots after the support, for the positions from `length` on

  constexpr int32_t total() const { return num_support + num_appended; }
};

// Gives each list's new support its slots. A row that the list holds keeps its slot, unless that
// now lies past the support. Such rows take the first free slots, and the missing rows take the
// others in order of position. All appended slots are filled from their pages.
struct PlaceSupportArgs {
  int32_t num_lists = 0, num_ranks = 1;
  SlotCounts before, after;
  // The support is the sink, `num_kept` candidates, and the tokens up to `after.length`.
  int32_t num_sink = 0, num_kept = 0;
  // [lists][num_kept], in order of position. If it is empty, the tokens after the sink are kept.
  DeviceSpan<const RankedCandidate> selection;
  DeviceSpan<const PagePlace> pages;
  DeviceSpan<int32_t> positions;  // updated: [lists][capacity], in each slot of the support
  DeviceSpan<RowSource> sources;  // written: [lists][after.total()]
  DeviceSpan<int32_t> counts;     // written: of sources, at [route * counts_stride + list]
  int64_t counts_stride = 0;

  constexpr int32_t* positions_of(int64_t list) const {
    return positions.address() + list * (positions.size() / num_lists);
  }
  // Of the new support's token number `index`, in order of position.
  constexpr int32_t support_position(int64_t list, int32_t index) const {
    const int32_t kept = index - num_sink;
    if (kept >= num_kept) return after.length - (after.num_support - index);
    if (kept < 0 || selection.empty()) return index;
    return position_of(selection.address()[list * num_kept + kept]);
  }
  // Of the row that a slot holds before this operation.
  constexpr int32_t old_position(int64_t list, int32_t slot) const {
    return slot < before.num_support ? positions_of(list)[slot]
                                     : before.length + slot - before.num_support;
  }
};

// A row of the context.
struct RowName {
  int32_t list, position;
};

// The offsets of rows in pages, and in the packed buffers that go between ranks.
struct RowOffsets {
  int64_t row_size = 0;
  int64_t rows_per_buffer = 1;
  DeviceSpan<const PagePlace> pages;

  constexpr int64_t within_page(int64_t list, int32_t token) const {
    return (list * 2 * kPageTokens + token % kPageTokens) * row_size;
  }
  constexpr int64_t in_page(const RowName& row) const {
    return pages.address()[row.position / kPageTokens].offset + within_page(row.list, row.position);
  }
  // Of the row number `index` of those that one rank sends to another.
  constexpr int64_t in_buffer(int64_t index) const {
    return index % rows_per_buffer * 2 * row_size;
  }
};

// On the decoding rank: turns sources into moves to the working set. Each route's moves are in
// order of list and slot. A row from another rank gets a name too, at the same index.
struct ListMovesArgs {
  RowOffsets offsets;
  int32_t first_list = 0, num_lists = 0;
  int32_t rank = 0, num_ranks = 1;
  DeviceSpan<const RowSource> sources;      // [lists][slots]
  DeviceSpan<const int64_t> working_pages;  // their offsets in the pool
  DeviceSpan<const int64_t> route_starts;   // [routes], in `moves`
  DeviceSpan<const int32_t> list_starts;  // [route * starts_stride + list], from the route's start
  int64_t starts_stride = 0;
  DeviceSpan<KvMove> moves;
  DeviceSpan<RowName> names;

  constexpr int32_t num_slots() const { return static_cast<int32_t>(sources.size() / num_lists); }
  constexpr RowSource source(int32_t list, int32_t slot) const {
    return sources.address()[int64_t{list} * num_slots() + slot];
  }
  constexpr int64_t in_working_set(int32_t list, int32_t slot) const {
    return working_pages.address()[slot / kPageTokens] +
           offsets.within_page(first_list + list, slot);
  }
  // Writes the move for a slot, which is number `count` of its list on its route.
  constexpr void write(int32_t list, int32_t slot, int route, int32_t count) const {
    const int64_t index = list_starts.address()[route * starts_stride + list] + count;
    const int64_t at = route_starts.address()[route] + index;
    const RowName name{first_list + list, source(list, slot).position()};
    KvMove move{offsets.in_buffer(index), in_working_set(list, slot)};
    if (route == num_ranks) {
      move.from = in_working_set(list, source(list, slot).slot());
    } else if (route == rank) {
      move.from = offsets.in_page(name);
    } else {
      names.address()[at] = name;
    }
    moves.address()[at] = move;
  }
};

// On a page's owner: turns the names that a decoding rank sent into moves to its buffers.
struct LocateRowsArgs {
  RowOffsets offsets;
  int64_t first_index = 0;  // of these rows, among all for that rank
  DeviceSpan<const RowName> names;
  DeviceSpan<KvMove> moves;  // written

  constexpr void write(int64_t i) const {
    moves.address()[i] = {offsets.in_page(names.address()[i]), offsets.in_buffer(first_index + i)};
  }
};

}  // namespace sfi
