#pragma once

#include <span>
#include <vector>

#include "kvstore/page_pool.h"
#include "kvstore/state_layout.h"
#include "worker/forward.h"

namespace sfi {

// The DeltaNet layers, for rows whose states lie in this rank's pool.
class DeltaRuns {
 public:
  // `from` and `to` are the page offsets of a state. Without `to`, no state changes.
  struct Run {
    DeltaRun rows;
    std::span<const int64_t> from, to;
  };

  DeltaRuns(Device& device, const Forward& forward, const PagePool& pool)
      : device_(device), forward_(forward), pool_(pool) {}

  // Uploads a step's tables. The number of runs alone decides what `mix` queues.
  void prepare(std::span<const Run> runs) {
    std::vector<DeltaRun> table;
    std::vector<int64_t> pages;
    const auto add = [&](std::span<const int64_t> offsets) {
      const auto first = static_cast<int32_t>(pages.size());
      for (const int64_t offset : offsets) pages.push_back(PagePool::in_floats(offset));
      return offsets.empty() ? -1 : first;
    };
    for (const auto& [rows, from, to] : runs)
      table.push_back({rows.first_row, rows.num_rows, rows.num_repeats, add(from), add(to)});
    runs_.assign(table);
    pages_.assign(pages);
  }

  void mix(int layer, const Rows& projected, DeviceSpan<float> mixed) {
    if (runs_.span().empty()) return;
    const DeltaShape& shape = forward_.config().delta;
    const int64_t first_piece =
        int64_t{forward_.config().place_of(layer)} * shape.num_value_heads();
    device_.run_delta(
        {shape,
         forward_.delta_weights(layer),
         projected,
         {mixed, projected.count, shape.output_size()},
         runs_.span(),
         {pool_.floats(), pages_.span(), shape.state_size(), first_piece, state_.pieces_per_page}});
  }

 private:
  Device& device_;
  const Forward& forward_;
  const PagePool& pool_;
  const StateLayout state_{forward_.config()};
  DeviceArray<DeltaRun> runs_{device_};
  DeviceArray<int64_t> pages_{device_};
};

}  // namespace sfi
