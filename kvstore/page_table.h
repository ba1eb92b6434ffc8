#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention_ops.h"

namespace sfi {

// Chosen by rank 0, and never used twice.
using PageId = int64_t;

struct Page {
  PageId id = 0;
  int32_t owner = 0;
  int32_t first_position = 0;
  bool stays_in_memory = false;  // it is never written to the disk
};

// Where one sequence's context lives. Every rank holds the whole table.
class PageTable {
 public:
  // `page` starts where the table ends.
  void append(const Page& page);

  std::span<const Page> pages() const { return pages_; }
  int64_t end_position() const;

  // The index of the page that holds `position`. It is quickest if `hint` is that page, or the one
  // before it.
  size_t find(int32_t position, size_t hint = 0) const;

  int64_t most_pages_on_a_rank() const;

  // The number of leading pages that both tables share.
  int64_t num_shared_with(const PageTable& other) const;

 private:
  std::vector<Page> pages_;
  std::vector<int64_t> pages_by_rank_;
};

}  // namespace sfi
