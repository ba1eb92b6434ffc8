#pragma once

#include <map>

#include "worker/block_moves.h"
#include "worker/sequence.h"

namespace sfi {

// The hidden rows of chunks that have stopped between two layers. Its buffers are used again and
// never freed, since that would make a GPU wait, and record its graphs again.
class PausedRows {
 public:
  explicit PausedRows(Device& device) : device_(device), copying_(device) {}

  // First takes back the buffers of sequences that are not in `sequences`.
  void pause(SequenceId id, const Rows& rows, const Sequences& sequences) {
    for (auto next = paused_.begin(); next != paused_.end();) {
      const auto current = next++;
      if (!sequences.contains(current->first)) give_back(current->first);
    }
    if (spare_.empty()) spare_.emplace_back(device_);
    if (paused_.try_emplace(id, std::move(spare_.back())).second) spare_.pop_back();
    copy(rows, rows.data, paused_.at(id).resize(rows.data.size()));
  }

  void resume(SequenceId id, const Rows& rows) {
    expect(paused_.at(id).span().size() == rows.data.size(), "the rows that were paused");
    copy(rows, paused_.at(id).span(), rows.data);
    give_back(id);
  }

 private:
  void give_back(SequenceId id) { spare_.push_back(std::move(paused_.extract(id).mapped())); }

  void copy(const Rows& shape, DeviceSpan<const float> from, DeviceSpan<float> to) {
    const auto width = static_cast<int32_t>(shape.stride);
    copying_.assign({{0, 0, width, static_cast<int32_t>(shape.count), width, width}});
    copying_.run(from, to);
  }

  Device& device_;
  BlockMoves copying_;
  std::map<SequenceId, DeviceArray<float>> paused_;
  std::vector<DeviceArray<float>> spare_;
};

}  // namespace sfi
