#pragma once

#include <string>
#include <vector>

#include "measure/bench/step_speed.h"

namespace sfi {

struct BenchReport {
  std::string model;
  std::string device;
  int num_ranks = 1, group_size = 1;
  int64_t checkpoint_context = 0;
  BenchSettings settings;
  std::vector<BenchRow> rows;
  std::vector<KernelTime> kernels;
  std::optional<MixResult> mix;

  int64_t weight_bytes = 0;
  int64_t peak_memory_bytes = 0;  // of rank 0's process

  std::string as_table() const;
  std::string as_json() const;
};

}  // namespace sfi
