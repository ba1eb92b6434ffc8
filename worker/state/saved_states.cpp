#include "worker/state/saved_states.h"

namespace sfi {

SavedStates::SavedStates(Device& device, Communicator& ring, PageStore& store,
                         const ModelConfig& config)
    : ring_(ring),
      store_(store),
      state_(config),
      clearing_(device),
      copying_(device),
      room_(device) {
  if (state_.is_empty()) return;
  const auto size = static_cast<int32_t>(PagePool::in_floats(store.pool().layout().page_size()));
  const int32_t width = size / kPageTokens;
  clearing_.assign({{-1, 0, width, kPageTokens, width, width}});
  copying_.assign({{0, 0, width, kPageTokens, width, width}});
  clearing_.run({}, room_.resize(size));
}

void SavedStates::take_pages(Sequence& sequence) {
  int64_t left = sequence.admission.num_state_pages;
  const auto take = [&](std::vector<int64_t>& offsets, int64_t count) {
    offsets.resize(count);
    left -= count;
    for (int64_t& offset : offsets) clear_page(offset = store_.take_working_page());
  };
  take(sequence.delta_page_offsets, state_.delta_pages);
  take(sequence.draft_page_offsets,
       sequence.options().mode == Mode::exact ? state_.delta_pages : 0);
  take(sequence.window_page_offsets, left);
}

void SavedStates::give_back_pages(const Sequence& sequence) {
  for (const auto* offsets : {&sequence.delta_page_offsets, &sequence.draft_page_offsets,
                              &sequence.window_page_offsets}) {
    for (const int64_t offset : *offsets) store_.give_back_working_page(offset);
  }
}

// A saved window's slots are in order of position. Empty on other ranks than the decoding one.
DeviceSpan<float> SavedStates::live_page(const Sequence& sequence, int32_t position,
                                         int64_t part) const {
  if (!sequence.is_decoded_here()) return {};
  if (part < state_.delta_pages) return store_.pool().page(sequence.delta_page_offsets[part]);
  part -= state_.delta_pages;
  const int64_t slots_back = state_.saved_slots(position) - part / state_.slot_pages;
  const int64_t slot = state_.slot_of(position - slots_back * kPageTokens);
  return store_.pool().page(
      sequence.window_page_offsets.at(slot * state_.slot_pages + part % state_.slot_pages));
}

void SavedStates::copy(int from_rank, DeviceSpan<float> from, int to_rank, DeviceSpan<float> to) {
  const Transfer sent{to_rank, from.as<std::byte>()}, received{from_rank, to.as<std::byte>()};
  const bool sends = ring_.rank() == from_rank, receives = ring_.rank() == to_rank;
  if (sends && receives) {
    copying_.run(from, to);
  } else {
    ring_.exchange({&sent, size_t{sends}}, {&received, size_t{receives}});
  }
}

void SavedStates::restore(const SavedState& saved, const Sequence& sequence) {
  for (int64_t part = 0; const Page& page : saved.pages) {
    const bool is_here = page.owner == ring_.rank();
    copy(page.owner, is_here ? store_.read(page.id, room_.span()) : DeviceSpan<float>(),
         sequence.decoding_rank(), live_page(sequence, saved.position, part++));
  }
}

// The pages come one at a time, since the device may have room for no more.
void SavedStates::save(const SavedState& saved, const Sequence& sequence) {
  for (int64_t part = 0; const Page& page : saved.pages) {
    const DeviceSpan<float> live = live_page(sequence, saved.position, part++);
    if (page.owner != ring_.rank()) {
      copy(sequence.decoding_rank(), live, page.owner, {});
      continue;
    }
    store_.add(page);
    store_.open({&page.id, 1});
    copy(sequence.decoding_rank(), live, page.owner,
         store_.pool().page(store_.offset(page.id).value()));
    store_.close(page.id, true);
    store_.release(page.id);
  }
}

}  // namespace sfi
