#pragma once

#include <cstdint>

namespace sfi {

// Consecutive indexes, such as of layers or rows.
struct Range {
  int64_t first = 0, count = 0;

  int64_t end() const { return first + count; }
  bool holds(int64_t index) const { return index >= first && index < end(); }
  Range times(int64_t factor) const { return {first * factor, count * factor}; }
};

}  // namespace sfi
