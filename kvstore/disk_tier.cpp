#include "kvstore/disk_tier.h"

#include <bit>
#include <cerrno>

#include "common/error.h"
#include "common/log.h"

namespace sfi {
namespace {

constexpr int kNumReaders = 4;
constexpr Seconds kSpaceCheckInterval{0.25};
constexpr Seconds kPauseAfterFailure{5};

}  // namespace

DiskTier::DiskTier(Device& device, const PageLayout& layout, const DiskSettings& settings,
                   int64_t budget, int64_t num_buffers)
    : folder_(settings.folder),
      file_(folder_->open(settings.model, settings.hook), settings.model, FileGeometry::of(layout)),
      budget_(budget),
      num_sharing_(settings.num_sharing),
      buffers_(device, layout, num_buffers),
      readers_(kNumReaders) {
  buffers_.allocate_all();
}

// The records vouch for themselves, so a damaged header is only written again. A page's id comes
// from its name, so that the members of a group give their parts of it the same one.
std::vector<StoredPage> DiskTier::load(int rank, int num_ranks) {
  if (folder_->is_temporary()) return {};
  std::vector<PageRecord> found = file_.read_records();
  for (const PageRecord& record : found) slots_.claim(record.slot);
  std::ranges::stable_sort(found, std::greater(), [](const PageRecord& record) {
    return std::pair(record.use.at, -record.first_position);
  });
  std::vector<StoredPage> pages;
  for (PageRecord& record : found) {
    const auto bits = std::bit_cast<std::array<uint64_t, 4>>(record.name.name)[0];
    const PageId id =
        -1 - (static_cast<int64_t>(bits % (INT64_MAX / num_ranks)) * num_ranks + rank);
    if (std::ssize(pages) == budget_ || records_.contains(id)) {
      slots_.give_back(record.slot);
      continue;
    }
    pages.push_back(
        {{id, rank, static_cast<int32_t>(record.first_position)}, record.name, record.use});
    records_.emplace(id, std::move(record));
  }
  file_.erase_all_but(slots_.used(), false);
  file_.write_header();
  folder_->trim_others(budget_ * file_.geometry().slot_bytes() - file_.file().allocated_bytes());
  return pages;
}

// For all files in the folder.
int64_t DiskTier::room_bytes() const {
  return std::min(budget_ * file_.geometry().slot_bytes(),
                  file_.file().allocated_bytes() + folder_->other_bytes() +
                      folder_->free_bytes() / num_sharing_);
}

bool DiskTier::is_failing() const {
  return failed_at_ && Clock::now() - *failed_at_ < kPauseAfterFailure;
}

int64_t DiskTier::capacity() {
  if (!measured_at_ || Clock::now() - *measured_at_ > kSpaceCheckInterval) {
    capacity_ = is_failing() ? 0 : room_bytes() / file_.geometry().slot_bytes();
    measured_at_ = Clock::now();
  }
  return std::max(capacity_, num_pages());
}

ColdPage DiskTier::locate(PageId id) const {
  const auto writing = std::ranges::find(writes_, std::optional(id), &Write::id);
  if (writing != writes_.end()) return {id, buffers_.blocks(writing->buffer)};
  return {id, std::nullopt, &records_.at(id)};
}

// On the writer's thread. A segment is reserved whole, if there is room, as its first slot is
// written.
void DiskTier::make_room_for(int64_t slot) const {
  const FileGeometry& geometry = file_.geometry();
  const int64_t unused = room_bytes() - file_.file().allocated_bytes();
  const bool reserves = slot % geometry.segment_slots == 0 &&
                        slot + geometry.segment_slots <= budget_ &&
                        unused >= geometry.segment_bytes();
  folder_->trim_others(unused - (reserves ? geometry.segment_bytes() : geometry.slot_bytes()));
  if (reserves) file_.file().reserve(geometry.segment_offset(slot), geometry.segment_bytes());
}

DiskTier::Written DiskTier::write_now(const HostBlocks& blocks, PageRecord record,
                                      bool has_name) const {
  const FileGeometry& geometry = file_.geometry();
  for (int64_t layer = 0; layer < geometry.num_layers; ++layer) {
    record.checksums.push_back(block_checksum(blocks[layer]));
    if (!file_.file().write(geometry.block_offset(record.slot, layer), blocks[layer]))
      return {{}, errno};
  }
  if (has_name && !file_.write_record(record)) return {{}, errno};
  return {std::move(record.checksums)};
}

void DiskTier::write(PageId id, const std::optional<StoredPage>& label,
                     const std::function<void(const HostBlocks&)>& fill) {
  expect(has_free_buffer() && num_pages() < budget_, "room to write a page");
  const int64_t buffer = buffers_.take();
  const HostBlocks blocks = buffers_.blocks(buffer);
  fill(blocks);
  const bool has_name = label && !folder_->is_temporary();
  const StoredPage stored = has_name ? *label : StoredPage{};
  const PageRecord record{slots_.take(), stored.name, stored.page.first_position, stored.use};
  records_.emplace(id, record);
  writes_.push_back({id, buffer, writer_.run([=, this] {
                       make_room_for(record.slot);
                       return write_now(blocks, record, has_name);
                     })});
}

std::vector<PageId> DiskTier::finish_writes(bool wait_for_one) {
  if (wait_for_one && !writes_.empty()) writes_.front().written.wait();
  std::vector<PageId> failed;
  while (!writes_.empty() && is_ready(writes_.front().written)) {
    Write write = std::move(writes_.front());
    writes_.pop_front();
    buffers_.give_back(write.buffer);
    Written written = write.written.get();
    if (!write.id) continue;
    if (written.error == 0) {
      records_.at(*write.id).checksums = std::move(written.checksums);
      continue;
    }
    if (!is_failing()) {
      log_warning("cannot write pages in {}: {}", folder_->path().string(),
                  std::generic_category().message(written.error));
    }
    failed_at_ = Clock::now();
    measured_at_.reset();
    failed.push_back(*write.id);
  }
  return failed;
}

void DiskTier::name(const StoredPage& label) {
  PageRecord& record = records_.at(label.page.id);
  record.name = label.name;
  record.first_position = label.page.first_position;
  record.use = label.use;
  writer_.run([this, record] { file_.write_record(record); });
}

void DiskTier::note_use(PageId id, const PageUse& use) {
  writer_.run([this, slot = records_.at(id).slot, use] { file_.note_use(slot, use); });
}

void DiskTier::remove(PageId id) {
  const PageRecord record = records_.extract(id).mapped();
  const auto writing = std::ranges::find(writes_, std::optional(id), &Write::id);
  if (writing != writes_.end()) writing->id.reset();
  slots_.give_back(record.slot);
  has_remains_ = true;
  if (record.use.at != 0) writer_.run([this, slot = record.slot] { file_.clear_record(slot); });
}

void DiskTier::erase_removed(bool overwrites) {
  if (!has_remains_) return;
  const auto erase = [&] {
    if (!file_.erase_all_but(slots_.used(), overwrites))
      refuse("cannot erase pages in {}: {}", folder_->path().string(), system_reason());
  };
  writer_.run(erase).get();
  has_remains_ = !overwrites;
  measured_at_.reset();
}

}  // namespace sfi
