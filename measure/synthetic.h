#pragma once

#include <vector>

#include "kvstore/page_pool.h"

namespace sfi {

// Stored keys or values, [num_rows][row], whose elements are random with unit variance.
std::vector<Bf16> synthetic_rows(const HeadShape& heads, int64_t num_rows);

// Fills pages with random keys and values of unit variance, so that a long context can be timed
// without its prefill.
class SyntheticPages {
 public:
  SyntheticPages(Device& device, const HeadShape& heads) : device_(device), heads_(heads) {}

  // The page's contents depend on its first position alone.
  void fill(const PagePool& pool, int64_t offset, int32_t first_position);

 private:
  Device& device_;
  HeadShape heads_;
  DeviceArray<Bf16> noise_{device_};  // empty until the first page
  DeviceArray<KvMove> moves_{device_};
};

}  // namespace sfi
