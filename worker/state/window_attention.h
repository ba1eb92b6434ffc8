#pragma once

#include <span>
#include <vector>

#include "kvstore/page_pool.h"
#include "kvstore/state_layout.h"
#include "worker/forward.h"
#include "worker/sequence.h"

namespace sfi {

// The windowed layers' attention, for rows of the sequences that this rank decodes.
class WindowAttention {
 public:
  // Consecutive positions of a sequence. The runs' rows lie end to end.
  struct Run {
    const Sequence* sequence;
    int32_t first_position, num_rows;
  };

  WindowAttention(Device& device, const Forward& forward, const PagePool& pool);

  // Uploads a step's tables. With one row in each run, the number of runs alone decides what
  // `attend` queues.
  void prepare(std::span<const Run> runs);
  // Stores the rows' KV in their windows, and writes their partial results.
  void attend(int layer, const Rows& projected, DeviceSpan<float> partials);

 private:
  // A window has room for one page's new rows, so wave number N takes the Nth page of every run.
  struct Wave {
    std::vector<Range> rows;
    Range groups, table_rows;
    AttentionBounds bounds;
  };
  // The tables that differ between the layers that lie in different pages of a slot.
  struct Places {
    explicit Places(Device& device) : pages(device), kv_offsets(device) {}

    DeviceArray<AttentionPage> pages;
    DeviceArray<int64_t> kv_offsets;
  };
  struct Tables;

  void add_group(const Run& run, int32_t first_row, Wave& wave, Tables& tables) const;

  Device& device_;
  const Forward& forward_;
  const PagePool& pool_;
  const ModelConfig& config_ = forward_.config();
  const Rotary& rotary_ = config_.window_rotary ? *config_.window_rotary : config_.rotary;
  const StateLayout state_{config_};
  std::vector<Wave> waves_;
  bool has_turns_ = false;  // of this step, which may start at any layer
  std::vector<Places> places_;
  DeviceArray<AttentionGroup> groups_{device_};
  DeviceArray<AttentionRow> rows_{device_};
  DeviceArray<int32_t> positions_{device_};
  DeviceArray<double> frequencies_{device_};
  DeviceArray<float> turns_{device_}, queries_{device_};
};

}  // namespace sfi
