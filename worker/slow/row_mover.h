#pragma once

#include <vector>

#include "comm/communicator.h"
#include "kvstore/page_stream.h"

namespace sfi {

// One rank's part in moving KV rows. The moves lie in one table on the device.
struct RowMoves {
  DeviceSpan<const KvMove> table;
  // Rows that end here, by route (see RowSource::route). Another rank's come from a packed buffer.
  Blocks incoming;
  Blocks outgoing;           // by rank: rows that go to a packed buffer, in that rank's order
  bool may_be_cold = false;  // whether any source may lie in a page that is streamed
};

// Copies KV rows within a rank's pool, and between ranks as one packed buffer for each peer.
class RowMover {
 public:
  // Rows that exceed `staging_bytes`, for all peers together, travel in several buffers.
  RowMover(Device& device, Communicator& communicator, const PagePool& pool, PageStream& stream,
           int64_t staging_bytes);

  int64_t row_bytes() const { return 2 * pool_.layout().row_size * int64_t{sizeof(Bf16)}; }
  RowOffsets offsets(DeviceSpan<const PagePlace> pages = {}) const {
    return {pool_.layout().row_size, rows_per_buffer_, pages};
  }
  // What a PagePlace holds for a sequence's page offset. The rows of a streamed page all get
  // negative offsets from it.
  int64_t place_of(int64_t page_offset) const {
    return page_offset < 0 ? page_offset * pool_.layout().page_size() : page_offset;
  }

  // Every rank calls this together. Cold rows must be in the layer that was just streamed.
  void run(const RowMoves& moves);

 private:
  void fetch_cold_rows(const RowMoves& moves);
  void copy(const KvRows& from, const KvRows& to, DeviceSpan<const KvMove> moves);
  void copy_from_pages(const RowMoves& moves, int64_t first, int64_t count, const KvRows& to);
  bool exchange_buffers(const RowMoves& moves, int64_t first_row,
                        const std::function<void()>& meanwhile);

  Device& device_;
  Communicator& communicator_;
  const PagePool& pool_;
  PageStream& stream_;
  int64_t rows_per_buffer_;
  // While cold rows are being copied: those rows, and the table with their offsets in `fetched_`
  // encoded by offset_of_streamed.
  std::optional<KvRows> fetched_;
  std::vector<KvMove> host_table_;
  DeviceArray<KvMove> uploaded_{device_};
  DeviceArray<Bf16> staging_{device_};
};

}  // namespace sfi
