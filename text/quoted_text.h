// Text with its "quoted" ranges: the bytes that a user wrote. Those never become control tokens.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace sfi {

struct ByteRange {
  size_t begin, end;
};

struct QuotedText {
  std::string text;
  std::vector<ByteRange> quoted;  // sorted, disjoint
};

// Those of the sorted, disjoint `ranges` that reach into `window`.
inline std::span<const ByteRange> overlapping(std::span<const ByteRange> ranges, ByteRange window) {
  if (window.begin == window.end) return {};
  const auto first = std::ranges::upper_bound(ranges, window.begin, {}, &ByteRange::end);
  return {first, std::ranges::lower_bound(first, ranges.end(), window.end, {}, &ByteRange::begin)};
}

}  // namespace sfi
