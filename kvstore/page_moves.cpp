// How the store makes room, and moves pages between its tiers. No copy is left queued on the
// device.
#include <cstring>

#include "kvstore/page_store.h"

namespace sfi {

bool PageStore::starts_idle(const std::set<Order>& tier) {
  return !tier.empty() && tier.begin()->standing == Standing::idle;
}

int64_t PageStore::take_device_slot() {
  if (!pool_.has_room()) {
    expect(!in_device_.empty() && !first_of(in_device_).is_open,
           "a page that can leave the device");
    leave_device(first_of(in_device_));
  }
  return pool_.take();
}

bool PageStore::make_host_room(const Order& newcomer) {
  if (host_.find_room()) return true;
  if (in_host_.empty() || newcomer < *in_host_.begin()) return false;
  leave_memory(first_of(in_host_));
  return true;
}

// An older idle page gives way to any. A page in use that has nowhere else to go takes the slot of
// a copy too.
bool PageStore::make_disk_room(const Entry& newcomer, bool must) {
  if (cold_.disk->num_pages() < cold_.disk->capacity()) return true;
  if (cold_.disk->is_failing()) return false;
  if (starts_idle(on_disk_) && *on_disk_.begin() < newcomer.order()) {
    leave_disk(first_of(on_disk_));
    return true;
  }
  if (!must || !newcomer.is_held || copied_.empty()) return false;
  leave_disk(first_of(copied_));
  return true;
}

void PageStore::leave_device(Entry& entry) {
  if (!make_host_room(entry.order())) {
    leave_memory(entry);
    return;
  }
  const int64_t slot = host_.take();
  copy_to_host(entry, host_.blocks(slot));
  free_memory(entry);
  change(entry, [&] { entry.host_slot = slot; });
}

void PageStore::leave_memory(Entry& entry) {
  if (cold_.disk && !is_on_disk(entry) && !entry.page.stays_in_memory) {
    while (!cold_.disk->has_free_buffer()) finish_writes(true);
    if (make_disk_room(entry, true)) write(entry);
  }
  free_memory(entry);
  if (!is_on_disk(entry)) cold_.lost.insert(entry.page.id);
}

void PageStore::leave_disk(Entry& entry) {
  change(entry, [&] { cold_.disk->remove(entry.page.id); });
  if (!entry.is_in_memory()) cold_.lost.insert(entry.page.id);
}

void PageStore::free_memory(Entry& entry) {
  change(entry, [&] {
    if (entry.offset) pool_.give_back(*std::exchange(entry.offset, {}));
    if (entry.host_slot) host_.give_back(*std::exchange(entry.host_slot, {}));
  });
}

void PageStore::copy_to_host(const Entry& entry, const HostBlocks& to) {
  for (int64_t layer = 0; layer < cold_.layout.num_layers; ++layer) {
    const std::span<std::byte> block = to[layer].first(cold_.layout.layer_bytes());
    if (entry.offset) {
      device_.copy_out(pool_.block(*entry.offset, layer), block);
    } else {
      std::memcpy(block.data(), host_.blocks(*entry.host_slot)[layer].data(), block.size());
    }
  }
  device_.synchronize();
}

void PageStore::write(Entry& entry) {
  const bool is_sound = !cold_.lost.contains(entry.page.id);
  change(entry, [&] {
    cold_.disk->write(entry.page.id, is_sound ? entry.label : std::nullopt,
                      [&](const HostBlocks& to) { copy_to_host(entry, to); });
  });
}

void PageStore::finish_writes(bool waits) {
  for (const PageId id : cold_.disk->finish_writes(waits)) {
    Entry& entry = entries_.at(id);
    leave_disk(entry);
    if (entry.label && entry.is_in_memory()) unwritten_.push_back(id);
  }
}

// The new places are taken already.
void PageStore::promote(const std::map<PageId, Promotion>& promotions) {
  std::vector<ColdPage> pages;
  pages.reserve(promotions.size());
  for (const auto& [id, promotion] : promotions) pages.push_back(locate(entries_.at(id)));
  BlockReader::sort(pages);
  const auto copy = [&](size_t page, int64_t layer, std::span<const std::byte> block) {
    const Promotion& to = promotions.at(pages[page].id);
    if (to.offset) {
      device_.copy_in(block, pool_.block(*to.offset, layer));
    } else {
      std::memcpy(host_.blocks(*to.host_slot)[layer].data(), block.data(), block.size());
    }
  };
  reader_.scan(pages, 0, cold_.layout.num_layers, copy);
  for (const auto& [id, promotion] : promotions) {
    Entry& entry = entries_.at(id);
    free_memory(entry);
    const Promotion& to = promotion;
    change(entry, [&] {
      entry.offset = to.offset;
      entry.host_slot = to.host_slot;
    });
  }
}

}  // namespace sfi
