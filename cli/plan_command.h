#pragma once

#include <optional>
#include <string>

#include "kvstore/default_sizes.h"
#include "measure/plan/bounds.h"
#include "model/int8_weights.h"

namespace sfi {

inline constexpr int32_t kUsualGap = 24;

struct PlanSettings {
  std::string model;
  std::optional<std::string> rope_scaling;
  KvType kv_type = KvType::bf16;
  WeightType weight_type = WeightType::stored;
  KvSizes kv;
  HardwareChoice hardware;
  int num_ranks = 1;
  std::optional<int> group_size;
  std::optional<int64_t> context;
  std::optional<int32_t> gap;
  Workload work;  // but for the two above
  bool json = false;
};

// It needs no ranks. A workload that does not fit is an answer, not an error.
void plan_command(const PlanSettings& settings);

}  // namespace sfi
