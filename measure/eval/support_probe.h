#pragma once

#include "worker/slow/step_layout.h"

namespace sfi {

// Finds the share of dense attention that a working set kept, for each draft that a slow step
// checks. It sends the means over layers and heads, for the first, second and later steps after the
// refresh. It waits for the device in every layer.
class SupportProbe : public Observer {
 public:
  SupportProbe(Device& device, Group& group, const ModelConfig& config, SendToCoordinator send)
      : device_(device), group_(group), config_(config), send_(std::move(send)) {}

  void on_layer(const SpanLayout& span, const AttendedLayer& layer) override;

 private:
  void start(const SpanLayout& span);
  void add_layer(const SpanLayout& span, const AttendedLayer& layer);

  Device& device_;
  Group& group_;
  const ModelConfig& config_;
  SendToCoordinator send_;
  DeviceAttentionTables tables_{device_};
  DeviceArray<float> kept_{device_};
  AttentionArgs args_;
  std::vector<double> sums_;  // by draft
};

}  // namespace sfi
