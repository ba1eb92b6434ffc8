#pragma once

#include <span>
#include <vector>

#include "worker/sequence.h"
#include "worker/slow/row_mover.h"

namespace sfi {

// Moves KV rows between sequences' pages and their working sets. Every rank makes the same calls.
class Gather {
 public:
  // A working set that is to hold the support after `span`, followed by the rows of its drafts.
  struct Refresh {
    Sequence* sequence;
    const Span* span;
    // On the decoding rank: see PlaceSupportArgs.
    DeviceSpan<const RankedCandidate> selection;
    Traffic* traffic;  // the bytes that this rank sends for it are added here
  };

  Gather(Device& device, Communicator& communicator, const PagePool& pool, PageStream& stream,
         int64_t staging_bytes = 64 * kMiB)
      : device_(device),
        communicator_(communicator),
        layout_(pool.layout()),
        rows_at_once_(staging_bytes / 8),
        mover_(device, communicator, pool, stream, staging_bytes) {}

  // Copies the KV of positions [first, end) from the working set to its pages, which must be in the
  // pool. Returns the bytes that this rank sent.
  Traffic store(const Sequence& sequence, int32_t first, int32_t end);

  // Updates `layers` of the working sets, and fetches only the rows that they lack. Call it for the
  // layers in order. If any page is cold, `layers` must be the one layer that was just streamed.
  //
  // The device makes all the tables. The host waits once for each eight million rows of the
  // working sets, to learn how many go each way.
  void refresh(std::span<const Refresh> refreshes, const Range& layers);

 private:
  class Round;

  Device& device_;
  Communicator& communicator_;
  const PageLayout& layout_;
  const int64_t rows_at_once_;  // of working sets, which bounds the tables
  RowMover mover_;
  DeviceArray<PagePlace> pages_{device_};
  DeviceArray<RowSource> sources_{device_};
  DeviceArray<int32_t> counts_{device_};
  DeviceArray<int64_t> route_starts_{device_}, working_pages_{device_};
  DeviceArray<RowName> names_{device_};
  DeviceArray<KvMove> moves_{device_};
};

}  // namespace sfi
