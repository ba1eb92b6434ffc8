#pragma once

#include "worker/step_layout.h"

namespace sfi {

// For evaluation: the share of dense attention that a working set kept, for each row that a slow
// step checks. It waits for the device in every layer.
class SupportProbe {
 public:
  // The span's drafts were made on this rank, and its working set has not been refreshed since.
  SupportProbe(Device& device, const HeadShape& heads, const SpanLayout& span);

  // `partials` has the step's rows' results over the whole context.
  void add_layer(DeviceSpan<const float> queries, const KvRows& pool, float scale,
                 DeviceSpan<const float> partials);
  // The mean over layers and heads, for the first, second and later steps after the refresh.
  Observation result() const;

 private:
  Device& device_;
  HeadShape heads_;
  const SpanLayout& span_;
  DeviceAttentionTables tables_{device_};
  DeviceArray<float> kept_{device_};
  AttentionArgs args_;
  std::vector<double> sums_;
  int64_t num_layers_ = 0;
};

}  // namespace sfi
