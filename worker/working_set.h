#pragma once

#include <algorithm>
#include <cstdint>

#include "common/range.h"
#include "kernels/device_array.h"
#include "worker/options.h"

namespace sfi {

// The positions that the Selector chooses among in a context of `length` tokens: all but the sink
// and the recent window. It keeps `num_kept` of them.
struct Candidates {
  int32_t first, end;
  int32_t num_kept;

  Candidates(const SfiOptions& options, int32_t length)
      : first(std::min(options.sink, length)),
        end(std::max(first, length - options.recent)),
        num_kept(std::min(options.budget, end - first)) {}
  int32_t count() const { return end - first; }
  bool drops_some() const { return num_kept < count(); }
  bool need_scores() const { return drops_some() && num_kept > 0; }
};

// The pages that the sketch of a sequence of `length` tokens needs room for. 0 if it cannot recall.
inline int64_t count_sketched_pages(const SfiOptions& options, const HeadShape& heads,
                                    int64_t length) {
  const bool recalls = options.mode == Mode::sfi && options.recall > 0 &&
                       heads.head_dim % SketchLayout::kHeadMultiple == 0 &&
                       length > int64_t{options.sink} + options.budget + options.recent;
  return recalls ? length / kPageTokens : 0;
}

// The bytes of one list's sketch that a fast step reads, in a context of `length` tokens.
inline int64_t recalled_bytes(const SfiOptions& options, const HeadShape& heads, int64_t length) {
  const SketchLayout layout{heads.head_dim};
  const int64_t num_pages = count_sketched_pages(options, heads, length);
  const int64_t rows = num_pages == 0 ? 0 : layout.row(options.recall) - layout.row(0);
  return (num_pages * layout.scanned_size() + rows) * int64_t{sizeof(Bf16)};
}

// How many slots of a working set are filled. Each list (a layer and KV head) has the support in an
// order of its own, which SupportTables records. The KV itself is in the page pool.
class WorkingSet {
 public:
  explicit WorkingSet(const SlotCounts& slots = {}) : slots_(slots) {}

  const SlotCounts& slots() const { return slots_; }
  int32_t size() const { return slots_.total(); }
  bool is_approximate() const { return slots_.num_support < slots_.length; }

  // Takes the slot for a fast step's token, the same in every list.
  int32_t append() { return slots_.num_support + slots_.num_appended++; }
  // Gives back the slots that were taken for `position` and later ones.
  void cut_at(int32_t position) {
    slots_.num_appended = std::clamp(position - slots_.length, 0, slots_.num_appended);
  }
  // The slot that `append` gave to `position`.
  int32_t appended_slot(int32_t position) const {
    return slots_.num_support + position - slots_.length;
  }

 private:
  SlotCounts slots_;
};

// What the decoding rank's device remembers of a sequence's support.
struct SupportTables {
  explicit SupportTables(Device& device) : selection(device), positions(device) {}

  DeviceArray<RankedCandidate> selection;  // the last one: [lists][budget]
  DeviceArray<int32_t> positions;          // [lists][slots]: see PlaceSupportArgs
};

}  // namespace sfi
