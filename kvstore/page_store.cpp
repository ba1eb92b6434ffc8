// What the worker asks of the store. page_moves.cpp moves pages between the tiers.
#include "kvstore/page_store.h"

#include "common/error.h"
#include "common/log.h"

namespace sfi {

PageStore::PageStore(Device& device, const PageLayout& layout, const StoreSettings& settings)
    : device_(device),
      pool_(device, layout, settings.pages.device),
      host_(device, layout, settings.pages.host),
      buffers_(layout, settings.pages),
      folder_(settings.disk.folder),
      cold_{device, layout, buffers_.batch_blocks,
            settings.pages.disk == 0
                ? nullptr
                : std::make_unique<DiskTier>(device, layout, settings.disk, settings.pages.disk,
                                             buffers_.num_writes)},
      reader_(cold_, StreamBuffers::kOtherReads) {}

std::vector<StoredPage> PageStore::load(int rank, int num_ranks) {
  if (!cold_.disk) return {};
  std::vector<StoredPage> pages = cold_.disk->load(rank, num_ranks);
  std::ranges::sort(pages, {}, &StoredPage::recency);
  for (const StoredPage& stored : pages) {
    Entry& entry = entries_[stored.page.id] = {stored.page, stored};
    change(entry, [&] {
      entry.idle_since = num_releases_++;
      entry.is_full = true;
    });
  }
  return pages;
}

ByTier PageStore::capacity() {
  return {pool_.capacity(), host_.capacity(), cold_.disk ? cold_.disk->capacity() : 0};
}

ByTier PageStore::num_pages() const {
  return {pool_.num_pages(), host_.num_pages(), cold_.disk ? cold_.disk->num_pages() : 0};
}

PageStore::Order PageStore::Entry::order() const {
  if (!is_held) return {Standing::idle, idle_since, page.id};
  Standing closed = is_full ? Standing::full : Standing::partial;
  if (page.stays_in_memory) closed = Standing::in_memory;
  return {is_open ? Standing::open : closed, -page.first_position, page.id};
}

bool PageStore::is_on_disk(const Entry& entry) const {
  return cold_.disk && cold_.disk->contains(entry.page.id);
}

// Every change to a page's order or places goes through this, which keeps the lists in step.
void PageStore::change(Entry& entry, const std::function<void()>& edit) {
  for (std::set<Order>* list : {&in_device_, &in_host_, &on_disk_, &copied_})
    list->erase(entry.order());
  edit();
  if (entry.offset) in_device_.insert(entry.order());
  if (entry.host_slot) in_host_.insert(entry.order());
  if (is_on_disk(entry)) on_disk_.insert(entry.order());
  if (is_on_disk(entry) && entry.is_in_memory()) copied_.insert(entry.order());
}

void PageStore::add(const Page& page) {
  const Entry entry{.page = page, .is_held = true, .is_new = true};
  expect(entries_.emplace(page.id, entry).second, "a page that is new");
}

void PageStore::remove(PageId id) {
  if (id < 0 && !entries_.contains(id)) return;  // only other members had stored their parts
  Entry& entry = entries_.at(id);
  free_memory(entry);
  if (is_on_disk(entry)) leave_disk(entry);
  entries_.erase(id);
  cold_.lost.erase(id);
}

void PageStore::hold(PageId id) {
  Entry& entry = entries_.at(id);
  change(entry, [&] { entry.is_held = true; });
}

void PageStore::release(PageId id) {
  Entry& entry = entries_.at(id);
  change(entry, [&] {
    entry.is_held = false;
    entry.idle_since = num_releases_++;
  });
}

// They come one at a time, since there may be just one free slot to swap through.
void PageStore::open(std::span<const PageId> pages) {
  for (const PageId id : pages) {
    Entry& entry = entries_.at(id);
    change(entry, [&] { entry.is_open = true; });
  }
  for (const PageId id : pages) {
    Entry& entry = entries_.at(id);
    if (std::exchange(entry.is_new, false)) {
      const int64_t offset = take_device_slot();
      change(entry, [&] { entry.offset = offset; });
    }
    if (!entry.offset) promote({{id, {take_device_slot()}}});
    if (is_on_disk(entry)) leave_disk(entry);
  }
}

void PageStore::close(PageId id, bool is_full) {
  Entry& entry = entries_.at(id);
  change(entry, [&] {
    entry.is_open = false;
    entry.is_full = is_full;
  });
}

void PageStore::seal(const StoredPage& label) {
  const auto found = entries_.find(label.page.id);
  if (found == entries_.end()) return;
  const bool had_name = std::exchange(found->second.label, label).has_value();
  if (!cold_.disk || folder_->is_temporary() || label.page.stays_in_memory) return;
  const PageId id = label.page.id;
  if (had_name) {
    if (is_on_disk(found->second)) cold_.disk->note_use(id, label.use);
    return;
  }
  // An answer's page is named at the answer's end, and may have spilled before that.
  while (is_on_disk(found->second) && cold_.disk->is_writing(id)) finish_writes(true);
  is_on_disk(found->second) ? cold_.disk->name(label) : unwritten_.push_back(id);
}

// A page from the host frees the slot that the next one's victim needs, so those go one at a time.
void PageStore::warm_up(std::span<const PageId> pages) {
  std::map<PageId, Promotion> from_disk;
  for (const PageId id : pages) {
    const Entry& entry = entries_.at(id);
    if (entry.offset || from_disk.contains(id)) continue;
    if (pool_.has_room() || starts_idle(in_device_)) {
      const Promotion promotion{take_device_slot()};
      if (entry.host_slot) {
        promote({{id, promotion}});
      } else {
        from_disk[id] = promotion;
      }
    } else if (!entry.host_slot && make_host_room({Standing::full, INT64_MIN, 0})) {
      from_disk[id].host_slot = host_.take();
    }
  }
  promote(from_disk);
}

DeviceSpan<float> PageStore::read(PageId id, DeviceSpan<float> room) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) {
    cold_.lost.insert(id);
    return room;
  }
  if (const std::optional<int64_t> offset = found->second.offset) return pool_.page(*offset);
  const int64_t bytes = cold_.layout.layer_bytes();
  reader_.scan({locate(found->second)}, 0, cold_.layout.num_layers,
               [&](size_t /*page*/, int64_t layer, std::span<const std::byte> block) {
                 device_.copy_in(block, room.as<std::byte>().subspan(layer * bytes, bytes));
               });
  return room;
}

void PageStore::write_behind(bool waits) {
  if (!cold_.disk) return;
  finish_writes(waits);
  while (!unwritten_.empty() && !cold_.disk->is_failing()) {
    if (!cold_.disk->has_free_buffer()) {
      if (std::ssize(unwritten_) <= buffers_.num_writes) return;
      finish_writes(true);
      continue;
    }
    const auto found = entries_.find(unwritten_.front());
    unwritten_.pop_front();
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    if (entry.is_in_memory() && !is_on_disk(entry) && make_disk_room(entry, false)) write(entry);
  }
}

int64_t PageStore::num_unwritten() const {
  if (!cold_.disk) return 0;
  return cold_.disk->num_writes() + (cold_.disk->is_failing() ? 0 : std::ssize(unwritten_));
}

void PageStore::write_all() {
  while (num_unwritten() > 0) write_behind(true);
}

void PageStore::flush() try {
  if (!cold_.disk || folder_->is_temporary()) return;
  write_all();
  cold_.disk->erase_removed(false);
} catch (const InputError& error) {
  log_warning("{}", error.what());
}

int64_t PageStore::erase(const Erasure& erasure) {
  if (cold_.disk) cold_.disk->erase_removed(true);
  const bool names_none = erasure.is_for_jobs && erasure.job_pages.empty();
  return folder_ && !names_none ? folder_->erase_others(erasure) : 0;
}

std::vector<PageId> PageStore::take_lost() {
  const std::set<PageId> lost = std::exchange(cold_.lost, {});
  return {lost.begin(), lost.end()};
}

ColdReads PageStore::take_reads() {
  if (cold_.disk) cold_.reads.disk_seconds = cold_.disk->readers().take_busy_seconds();
  return std::exchange(cold_.reads, {});
}

ColdPage PageStore::locate(const Entry& entry) const {
  if (entry.host_slot) return {entry.page.id, host_.blocks(*entry.host_slot)};
  return is_on_disk(entry) ? cold_.disk->locate(entry.page.id) : ColdPage{entry.page.id};
}

std::vector<ColdPage> PageStore::locate_for_stream(std::span<const PageId> pages) {
  std::vector<ColdPage> located;
  int32_t& first_on_disk = cold_.reads.first_disk_position;
  for (const PageId id : pages) {
    const Entry& entry = entries_.at(id);
    located.push_back(locate(entry));
    if (!entry.host_slot) first_on_disk = std::min(first_on_disk, entry.page.first_position);
  }
  BlockReader::sort(located);
  return located;
}

}  // namespace sfi
