#pragma once

#include <unordered_map>

#include "kvstore/host_pages.h"
#include "kvstore/io_threads.h"
#include "kvstore/kv_folder.h"

namespace sfi {

struct DiskSettings {
  std::shared_ptr<KvFolder> folder;  // with no tier, only for erasing
  Digest model{};                    // from kv_identity, unless the folder is temporary
  int num_sharing = 1;               // ranks that fill the same disk
  AccessHook hook;
};

// A page outside device memory. If it has neither `memory` nor `record`, it is lost: all zeros.
struct ColdPage {
  PageId id = 0;
  std::optional<HostBlocks> memory;
  const PageRecord* record = nullptr;  // on the disk
};

// The disk tier of one rank. Pages are copied to write buffers, and a background thread writes
// them.
class DiskTier {
 public:
  // Throws InputError if the file cannot be opened.
  DiskTier(Device& device, const PageLayout& layout, const DiskSettings& settings, int64_t budget,
           int64_t num_buffers);

  // Call it first: takes in the pages that earlier processes left.
  std::vector<StoredPage> load(int rank, int num_ranks);

  // In pages: the budget, or less while the disk is full or failing, but at least `num_pages()`.
  int64_t capacity();
  int64_t num_pages() const { return std::ssize(records_); }
  bool contains(PageId id) const { return records_.contains(id); }
  // True for a few seconds after a write has failed.
  bool is_failing() const;
  // The result stays valid until the next non-const call.
  ColdPage locate(PageId id) const;

  bool has_free_buffer() const { return buffers_.num_pages() < buffers_.capacity(); }
  int64_t num_writes() const { return std::ssize(writes_); }
  // `fill` copies the page to a buffer. One with no label does not outlive the process.
  void write(PageId id, const std::optional<StoredPage>& label,
             const std::function<void(const HostBlocks&)>& fill);
  // Frees the buffers of writes that have ended, and returns the pages that could not be written.
  std::vector<PageId> finish_writes(bool wait_for_one);
  bool is_writing(PageId id) const { return locate(id).memory.has_value(); }
  // Makes a page that was written with no label outlive the process. Its write must have ended.
  void name(const StoredPage& label);
  void note_use(PageId id, const PageUse& use);
  void remove(PageId id);

  // Gives back the space of removed pages, once the writes before have ended. Throws InputError.
  void erase_removed(bool overwrites);

  const KvFolder& folder() const { return *folder_; }
  const PageFile& file() const { return file_; }
  IoThreads& readers() { return readers_; }

 private:
  struct Written {
    std::vector<uint64_t> checksums;
    int error = 0;
  };
  struct Write {
    std::optional<PageId> id;  // empty once it has been removed
    int64_t buffer;
    std::future<Written> written;
  };

  Written write_now(const HostBlocks& blocks, PageRecord record, bool has_name) const;
  void make_room_for(int64_t slot) const;
  int64_t room_bytes() const;

  std::shared_ptr<KvFolder> folder_;
  PageFile file_;
  int64_t budget_;
  int num_sharing_;
  int64_t capacity_ = 0;
  std::optional<Clock::time_point> measured_at_, failed_at_;
  Slots slots_;
  bool has_remains_ = true;  // of removed pages, perhaps from an earlier process
  std::unordered_map<PageId, PageRecord> records_;
  HostPages buffers_;
  std::deque<Write> writes_;
  IoThreads readers_;
  IoThreads writer_{1};  // one thread, so that the operations on a slot stay in order
};

}  // namespace sfi
