#pragma once

#include "worker/slow/ring_attention.h"
#include "worker/slow/state_routes.h"
#include "worker/state/delta_runs.h"
#include "worker/state/window_attention.h"

namespace sfi {

// The windowed or DeltaNet layers of a slow step.
//
// A window forgets rejected drafts by writing over them. A DeltaNet state cannot, so a span with
// drafts leaves it alone, and its inputs are kept until it is known how many rows count.
class StateLayers {
 public:
  explicit StateLayers(const StepParts& parts) : parts_(parts) {}

  // Uploads the step's tables. The other calls use `layout` until the next step.
  void prepare(const StepLayout& layout);
  // Projects the layer's rows, and returns what its mixer makes of this rank's own.
  DeviceSpan<float> mix(int layer);
  // After sampling: takes the accepted rows of spans with drafts into their states.
  void keep_accepted();

 private:
  void prepare_delta();
  void exchange(std::span<const StateRoutes::Message> sent,
                std::span<const StateRoutes::Message> received, Range StateRoutes::Message::* part);
  Rows rows_at(int64_t offset, int64_t count, int64_t size) const {
    return {buffer_.span().subspan(offset, count * size), count, size};
  }
  void mix_whole(int layer);
  void mix_parts(int layer);
  Rows kept_rows(int layer) const;

  StepParts parts_;
  Device& device_ = parts_.device;
  const ModelConfig& config_ = parts_.forward.config();
  const PagePool& pool_ = parts_.store.pool();
  const int num_delta_layers_ = std::max(config_.num_layers(Mixer::delta), 1);
  StateRoutes routes_;
  int64_t num_whole_rows_ = 0, num_kept_rows_ = 0;
  WindowAttention windows_{device_, parts_.forward, pool_};
  DeltaRuns delta_{device_, parts_.forward, pool_};
  BlockMoves inputs_in_{device_}, outputs_out_{device_}, states_in_{device_}, states_out_{device_};
  BlockMoves keeping_{device_};
  DeviceArray<DeltaRun> part_runs_{device_};
  DeviceArray<int64_t> part_states_{device_};
  DeviceArray<float> buffer_{device_}, mixed_{device_};
  DeviceArray<float> kept_{device_};  // [layer][row][input]
};

}  // namespace sfi
