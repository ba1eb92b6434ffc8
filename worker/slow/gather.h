#pragma once

#include <span>
#include <vector>

#include "comm/communicator.h"
#include "kvstore/page_stream.h"
#include "worker/sequence.h"

namespace sfi {

// Moves KV rows between sequences' pages and their working sets, as one packed buffer for each
// peer. Every rank makes the same calls.
class Gather {
 public:
  // Rows that exceed `staging_bytes`, for all peers together, travel in several buffers.
  Gather(Device& device, Communicator& communicator, const PagePool& pool, PageStream& stream,
         int64_t staging_bytes = 64 * kMiB);

  // Copies the KV of positions [first, end) from the working set to its pages, which must be in the
  // pool. Returns the bytes that this rank sent.
  Traffic store(const Sequence& sequence, int32_t first, int32_t end);

  // Plans the copies that update `layers` of a working set to the support after `span`, followed by
  // the rows of its drafts. Rows that the set already holds are not fetched. Only the decoding rank
  // passes `selected` (see WorkingSet::refresh). If any page is cold, `layers` must be the one
  // layer that was just streamed. Returns the bytes that this rank sends for these copies.
  Traffic add_refresh(Sequence& sequence, const Span& span, const Range& layers,
                      std::span<const int32_t> selected);
  // Makes the copies that `add_refresh` planned.
  void carry_out();

  // Copies the whole support without waiting for the device. All of the sequence's `pages` must be
  // in this rank's pool. `selection` is empty if the budget keeps all candidates or none.
  void refresh_whole(Sequence& sequence, const Span& span, DeviceSpan<const AttentionPage> pages,
                     DeviceSpan<const RankedCandidate> selection);

 private:
  struct RowName {
    int32_t list, position;
  };

  // Planned copies, as offsets in the pool. A source in a cold page is instead offset_of_streamed
  // of its index in `cold`.
  struct Copies {
    explicit Copies(int num_ranks) : outgoing(num_ranks), incoming(num_ranks) {}
    std::vector<KvMove> relocations;  // moves within working sets, which are done first
    std::vector<KvMove> local;
    // By peer, in the same order at both ends.
    std::vector<std::vector<int64_t>> outgoing, incoming;
    std::vector<ColdRow> cold;
  };

  int64_t row_bytes() const;
  int64_t source_of(const Sequence& sequence, size_t page, const RowName& row);
  void ask_owners(const std::vector<std::vector<RowName>>& wanted);
  std::vector<RowName> receive_request(int decoding_rank);
  bool exchange_buffer(const Copies& copies, int64_t first_row,
                       const std::function<void()>& meanwhile);
  void copy(const KvRows& from, const KvRows& to, const std::vector<KvMove>& moves);
  void copy_from_pages(const KvRows& to, const std::vector<KvMove>& moves);

  Device& device_;
  Communicator& communicator_;
  const PagePool& pool_;
  PageStream& stream_;
  int64_t rows_per_buffer_;
  Copies noted_{communicator_.size()};
  std::optional<KvRows> fetched_;  // the cold rows, while they are being copied
  DeviceArray<int64_t> counts_{device_};
  DeviceArray<int64_t> working_pages_{device_};
  DeviceArray<RowName> names_{device_};
  DeviceArray<KvMove> moves_{device_};
  DeviceArray<Bf16> staging_{device_};
};

}  // namespace sfi
