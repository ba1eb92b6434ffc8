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

  // Copies what fast steps made, positions [first, end), to their pages, which are in the pool.
  Traffic store(const Sequence& sequence, int32_t first, int32_t end);

  // Notes the copies that bring some layers of a working set to the support after `span`, followed
  // by its drafts' dense rows: only of rows that it lacks. The decoding rank gives `selected`, as
  // WorkingSet::refresh takes it. If any page is cold, that is the one layer just streamed.
  // Returns what this rank sends for it.
  Traffic add_refresh(Sequence& sequence, const Span& span, const Range& layers,
                      std::span<const int32_t> selected);
  // Makes the copies that were noted.
  void carry_out();

  // A whole refresh with no wait for the device, for a sequence whose `pages` are all in this
  // rank's pool. `selection` is empty if the candidates need no scores.
  void refresh_whole(Sequence& sequence, const Span& span, DeviceSpan<const AttentionPage> pages,
                     DeviceSpan<const RankedCandidate> selection);

 private:
  struct RowName {
    int32_t list, position;
  };

  // Offsets in the pool. One that is read from may be offset_of_streamed of an index in `cold`.
  struct Copies {
    explicit Copies(int num_ranks) : outgoing(num_ranks), incoming(num_ranks) {}
    std::vector<KvMove> relocations;  // within working sets, before all else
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
