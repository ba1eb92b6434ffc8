#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace sfi {

// Zero if there are none.
inline double median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

}  // namespace sfi
