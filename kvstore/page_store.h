#pragma once

#include <map>
#include <set>

#include "kvstore/block_reader.h"
#include "kvstore/page_pool.h"
#include "kvstore/tier_sizes.h"

namespace sfi {

struct StoreSettings {
  ByTier pages;
  DiskSettings disk;
};

// Stores one rank's pages in device memory, host memory and on disk. Rank 0 decides which pages
// exist, at most `pool_pages(capacity())`; the store decides their tier. For the worker's thread.
//
// Idle pages are evicted first, least recently used first. Pages in use are evicted from the
// highest position down, because slow steps scan each context in a cycle and LRU would miss every
// time.
//
// The disk also has copies of named pages, for later processes. Any page can be lost: to a fault,
// or, if it is idle, to make room there. It then reads as zeros until it is removed.
class PageStore {
 public:
  PageStore(Device& device, const PageLayout& layout, const StoreSettings& settings);

  // Call this first. Returns the pages that earlier processes left on disk, which start as idle.
  std::vector<StoredPage> load(int rank, int num_ranks);

  const PagePool& pool() const { return pool_; }
  const StreamBuffers& buffers() const { return buffers_; }
  ByTier capacity();
  // A page with a copy on the disk counts twice.
  ByTier num_pages() const;

  // A working set's page, by its offset in the pool. It never moves.
  int64_t take_working_page() { return take_device_slot(); }
  void give_back_working_page(int64_t offset) { pool_.give_back(offset); }

  // Adds a held page. It takes no memory until it is opened.
  void add(const Page& page);
  void remove(PageId id);
  // A page that is not held is idle.
  void hold(PageId id);
  void release(PageId id);

  // Keeps pages in device memory, to be written, until they are closed.
  void open(std::span<const PageId> pages);
  void close(PageId id, bool is_full);
  // Names a full page and queues it to be written to disk. For a page that has a name already, it
  // updates the last use. A page that has been removed is ignored.
  void seal(const StoredPage& label);
  // Moves held pages to warmer tiers, first to last, while those have room or idle pages.
  void warm_up(std::span<const PageId> pages);
  // The page's offset in device memory, if it is there. Calls above may move it, unless it is open.
  std::optional<int64_t> offset(PageId id) const { return entries_.at(id).offset; }

  // Gives a page's contents: where they lie in device memory, or else after a copy to `room`. A
  // page that has been removed counts as lost.
  DeviceSpan<float> read(PageId id, DeviceSpan<float> room);

  // Starts queued writes while buffers are free. If `waits`, it first waits for one write to end.
  // It also blocks while the queue is longer than the number of buffers, so that a crash loses
  // little.
  void write_behind(bool waits);
  int64_t num_unwritten() const;
  // Finishes all queued writes. Until its write ends, a page is read from its write buffer.
  void write_all();
  // Prepares the file for later processes: finishes all writes, and frees removed pages' space.
  void flush();
  // Wipes removed pages from this store's file, and the pages that `erasure` matches from the
  // folder's other files. Returns the number of the latter. Throws InputError.
  int64_t erase(const Erasure& erasure);

  // The pages lost, and the reads from cold tiers, since the last call.
  std::vector<PageId> take_lost();
  ColdReads take_reads();

  // For the stream.
  ColdTiers& cold_tiers() { return cold_; }
  BlockReader& reader() { return reader_; }
  std::vector<ColdPage> locate_for_stream(std::span<const PageId> pages);

 private:
  enum class Standing : uint8_t { idle, full, partial, in_memory, open };
  // Eviction order: the page with the smallest Order leaves its tier first.
  struct Order {
    Standing standing;
    int64_t place;
    PageId id;

    auto operator<=>(const Order&) const = default;
  };

  struct Entry {
    Page page;
    std::optional<StoredPage> label;
    bool is_held = false;
    int64_t idle_since = 0;
    bool is_new = false, is_full = false, is_open = false;
    std::optional<int64_t> offset, host_slot;

    bool is_in_memory() const { return offset || host_slot; }
    Order order() const;
  };

  // The new place of a page that moves to a warmer tier.
  struct Promotion {
    std::optional<int64_t> offset, host_slot;
  };

  bool is_on_disk(const Entry& entry) const;
  void change(Entry& entry, const std::function<void()>& edit);
  Entry& first_of(const std::set<Order>& tier) { return entries_.at(tier.begin()->id); }
  static bool starts_idle(const std::set<Order>& tier);
  ColdPage locate(const Entry& entry) const;

  int64_t take_device_slot();
  bool make_host_room(const Order& newcomer);
  bool make_disk_room(const Entry& newcomer, bool must);
  void leave_device(Entry& entry);
  void leave_memory(Entry& entry);
  void leave_disk(Entry& entry);
  void free_memory(Entry& entry);
  void copy_to_host(const Entry& entry, const HostBlocks& to);
  void write(Entry& entry);
  void finish_writes(bool waits);
  void promote(const std::map<PageId, Promotion>& promotions);

  Device& device_;
  PagePool pool_;
  HostPages host_;
  StreamBuffers buffers_;
  std::shared_ptr<KvFolder> folder_;
  ColdTiers cold_;
  BlockReader reader_;

  std::unordered_map<PageId, Entry> entries_;
  std::set<Order> in_device_, in_host_, on_disk_;
  std::set<Order> copied_;  // both in memory and on the disk
  std::deque<PageId> unwritten_;
  int64_t num_releases_ = 0;
};

}  // namespace sfi
