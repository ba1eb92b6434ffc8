#pragma once

#include <algorithm>
#include <vector>

#include "kernels/device_array.h"

namespace sfi {

// A table of moves for Device::copy_blocks.
class BlockMoves {
 public:
  explicit BlockMoves(Device& device) : device_(&device), moves_(device) {}

  void assign(const std::vector<BlockMove>& moves) {
    moves_.assign(moves);
    most_floats_ = 0;
    for (const BlockMove& move : moves)
      most_floats_ = std::max(most_floats_, int64_t{move.width} * move.num_rows);
  }

  // Makes the moves, or one of `num_parts` equal parts of them.
  void run(DeviceSpan<const float> from, DeviceSpan<float> to, int64_t part = 0,
           int64_t num_parts = 1) const {
    const int64_t count = moves_.span().size() / num_parts;
    if (count > 0)
      device_->copy_blocks({from, to, moves_.span().subspan(part * count, count), most_floats_});
  }

 private:
  Device* device_;
  DeviceArray<BlockMove> moves_;
  int64_t most_floats_ = 0;
};

}  // namespace sfi
