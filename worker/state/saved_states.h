#pragma once

#include "comm/communicator.h"
#include "kvstore/page_store.h"
#include "kvstore/state_layout.h"
#include "worker/block_moves.h"
#include "worker/sequence.h"

namespace sfi {

// Gives a sequence's state its pages, and copies it to and from those of the prefix cache.
class SavedStates {
 public:
  SavedStates(Device& device, Communicator& ring, PageStore& store, const ModelConfig& config);

  // These two are for the decoding rank. A new state is zeros, so that no saved one holds anything
  // of another sequence.
  void take_pages(Sequence& sequence);
  void give_back_pages(const Sequence& sequence);
  void clear_page(int64_t offset) const { clearing_.run({}, store_.pool().page(offset)); }

  // Every rank calls these two together.
  void restore(const SavedState& saved, const Sequence& sequence);
  void save(const SavedState& saved, const Sequence& sequence);

 private:
  DeviceSpan<float> live_page(const Sequence& sequence, int32_t position, int64_t part) const;
  void copy(int from_rank, DeviceSpan<float> from, int to_rank, DeviceSpan<float> to);

  Communicator& ring_;
  PageStore& store_;
  const StateLayout state_;
  BlockMoves clearing_, copying_;  // of a whole page
  DeviceArray<float> room_;        // for a cold page
};

}  // namespace sfi
