#pragma once

#include "comm/communicator.h"
#include "kvstore/page_stream.h"
#include "worker/sequence.h"

namespace sfi {

// Keeps sequences' sketches up with their contexts. A page's owner makes its sketch, and sends it
// to the decoding rank. Every rank makes the same calls.
class Sketcher {
 public:
  Sketcher(Device& device, Communicator& communicator, const PagePool& pool, PageStream& stream,
           const HeadShape& heads)
      : device_(device), communicator_(communicator), pool_(pool), stream_(stream), heads_(heads) {}

  // Adds `layers` of the full pages that hold candidates, in a context of `length` tokens. Call it
  // for the layers in order. If any page is cold, `layers` must be the one layer that was just
  // streamed. Returns what this rank sent.
  Traffic extend(Sequence& sequence, int32_t length, const Range& layers);

 private:
  void add_pages(const Sequence& sequence, std::span<const int32_t> pages, const Range& lists);
  // `targets` has an offset in `to` for each list of each page.
  void make(const Sequence& sequence, std::span<const int32_t> pages, const Range& lists,
            std::span<const int64_t> targets, DeviceSpan<Bf16> to);

  Device& device_;
  Communicator& communicator_;
  const PagePool& pool_;
  PageStream& stream_;
  const HeadShape heads_;
  const SketchPlaces places_ = SketchPlaces::of(heads_, pool_.layout().num_lists());
  DeviceArray<KvMove> moves_{device_};
  DeviceArray<Bf16> staging_{device_};
};

}  // namespace sfi
