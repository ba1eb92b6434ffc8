#pragma once

#include <algorithm>
#include <vector>

#include "kernels/device_array.h"

namespace sfi {

// The tables of one attention call, as the host builds them.
struct AttentionTables {
  std::vector<AttentionGroup> groups;
  std::vector<AttentionRow> rows;
  std::vector<AttentionPage> pages;

  // Makes a group of the rows added since the last one, and the pages from `first_page` on.
  void close_group(size_t first_page) {
    const int32_t first_row = groups.empty() ? 0 : groups.back().first_row + groups.back().num_rows;
    const auto num_rows = static_cast<int32_t>(rows.size()) - first_row;
    if (num_rows == 0) return;
    groups.push_back({first_row, num_rows, static_cast<int32_t>(first_page),
                      static_cast<int32_t>(pages.size() - first_page)});
  }
};

inline AttentionBounds bounds_of(std::span<const AttentionGroup> groups) {
  AttentionBounds bounds;
  for (const AttentionGroup& group : groups) {
    bounds.group_rows = std::max(bounds.group_rows, group.num_rows);
    bounds.group_pages = std::max(bounds.group_pages, group.num_pages);
    bounds.num_runs += group.num_runs();
  }
  return bounds;
}

class DeviceAttentionTables {
 public:
  explicit DeviceAttentionTables(Device& device) : groups_(device), rows_(device), pages_(device) {}

  // Uploads the tables, and returns AttentionArgs with only the tables and their bounds set.
  AttentionArgs upload(const AttentionTables& tables) {
    return {.groups = groups_.assign(tables.groups),
            .rows = rows_.assign(tables.rows),
            .pages = pages_.assign(tables.pages),
            .bounds = bounds_of(tables.groups)};
  }

 private:
  DeviceArray<AttentionGroup> groups_;
  DeviceArray<AttentionRow> rows_;
  DeviceArray<AttentionPage> pages_;
};

}  // namespace sfi
