#pragma once

#include "common/range.h"
#include "kvstore/page_store.h"

namespace sfi {

// A row of a cold page, in the layer that was streamed last.
struct ColdRow {
  int32_t page;  // in the order of the stream
  int32_t kv_head, token;
};

// Takes a slow step's cold pages through a ring of buffers in device memory, a layer at a time.
// The disk reads ahead on its own threads, and the copies run aside. If the device's memory is the
// host's, it reads straight into the ring.
class PageStream {
 public:
  explicit PageStream(PageStore& store);

  // The pages are distinct, and not in device memory. `will_fetch` keeps each layer until the next
  // begins, if it fits. Returns them in the order in which they will come.
  std::vector<PageId> start(std::span<const PageId> pages, const Range& layers, bool will_fetch);

  int64_t batch_blocks() const { return tiers_.batch_blocks; }
  int64_t batches_per_layer() const { return reader_.batches_per_layer(); }
  // The next batch's blocks, end to end, for the operations that are queued before the next call.
  DeviceSpan<const Bf16> next_batch();
  // Packs rows of the layer whose last batch has just come. Unless that was kept, this reads their
  // pages again.
  KvRows fetch(std::span<const ColdRow> rows);

 private:
  DeviceSpan<Bf16> staged(int64_t batch) const;
  void recycle_buffers(int64_t first_kept);
  void copy_next();
  void fetch_staged(std::span<const ColdRow> rows, const KvRows& to);
  void fetch_again(std::span<const ColdRow> rows, const KvRows& to);

  PageStore& store_;
  ColdTiers& tiers_;
  Device& device_;
  int64_t num_staged_;
  DeviceArray<std::byte> memory_{device_};
  DeviceSpan<Bf16> staging_;
  std::span<std::byte> staging_on_host_ = device_.host_view(staging_.as<std::byte>());
  BlockReader reader_;
  DeviceArray<Bf16> fetched_{device_};
  DeviceArray<KvMove> moves_{device_};

  bool keeps_layer_ = false;
  std::vector<Aside> copies_;  // by batch
  int64_t first_layer_ = 0;
  int64_t num_recycled_ = 0, num_given_ = 0;
};

}  // namespace sfi
