// The tables of a gather.
#include "kernels/cpu/plain_device.h"

namespace sfi::cpu {
namespace {

// Which rows are wanted or held is unpredictable, so the long loops avoid branches.
void place_list(const PlaceSupportArgs& args, int64_t list) {
  const int32_t size = args.after.num_support;
  const int32_t end = std::max(args.after.length, args.before.length + args.before.num_appended);
  std::vector<uint64_t> missing(ceil_div(end, 64));  // a bit for each position
  const auto bit = [](int32_t position) { return uint64_t{1} << (position % 64); };
  const auto is_missing = [&](int32_t at) { return (missing[at / 64] & bit(at)) != 0; };
  std::vector<int32_t> support(size);
  for (int32_t i = 0; i < size; ++i) {
    support[i] = args.support_position(list, i);
    missing[support[i] / 64] |= bit(support[i]);
  }

  int32_t* positions = args.positions_of(list);
  std::vector<int32_t> free_slots(size + 1);
  int32_t num_free = 0;
  const int32_t num_both = std::min(size, args.before.total());
  for (int32_t slot = 0; slot < num_both; ++slot) {
    const int32_t position = positions[slot] = args.old_position(list, slot);
    free_slots[num_free] = slot;
    num_free += int{!is_missing(position)};
    missing[position / 64] &= ~bit(position);
  }
  for (int32_t slot = num_both; slot < size; ++slot) free_slots[num_free++] = slot;

  RowSource* sources = args.sources.address() + list * args.after.total();
  std::fill_n(sources, size, RowSource::none());
  std::vector<int32_t> counts(args.num_ranks + 1);
  const auto set_source = [&](int32_t slot, RowSource source) {
    sources[slot] = source;
    ++counts[source.route(args.pages, args.num_ranks)];
  };
  auto free_slot = free_slots.begin();
  for (int32_t slot = size; slot < args.before.total(); ++slot) {
    const int32_t position = args.old_position(list, slot);
    if (!is_missing(position)) continue;
    missing[position / 64] &= ~bit(position);
    positions[*free_slot] = position;
    set_source(*free_slot++, RowSource::of_slot(slot));
  }
  int32_t num_missing = 0;
  for (const int32_t position : support) {
    support[num_missing] = position;
    num_missing += int{is_missing(position)};
  }
  for (const int32_t position : std::span(support).first(num_missing)) {
    positions[*free_slot] = position;
    set_source(*free_slot++, RowSource::of_position(position));
  }
  for (int32_t i = 0; i < args.after.num_appended; ++i)
    set_source(size + i, RowSource::of_position(args.after.length + i));
  for (int route = 0; route <= args.num_ranks; ++route)
    args.counts.address()[route * args.counts_stride + list] = counts[route];
}

}  // namespace

void PlainDevice::place_support(const PlaceSupportArgs& args) {
  threads_.for_each(args.num_lists, [&](int64_t list, Scratch&) { place_list(args, list); });
}

void PlainDevice::list_moves(const ListMovesArgs& args) {
  threads_.for_each(args.num_lists, [&](int64_t index, Scratch&) {
    const auto list = static_cast<int32_t>(index);
    std::vector<int32_t> counts(args.num_ranks + 1);
    for (int32_t slot = 0, end = args.num_slots(); slot < end; ++slot) {
      const int route = args.source(list, slot).route(args.offsets.pages, args.num_ranks);
      if (route >= 0) args.write(list, slot, route, counts[route]++);
    }
  });
}

void PlainDevice::locate_rows(const LocateRowsArgs& args) {
  for (int64_t i = 0; i < args.names.size(); ++i) args.write(i);
}

}  // namespace sfi::cpu
