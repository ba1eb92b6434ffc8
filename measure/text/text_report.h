#pragma once

#include <string>
#include <vector>

#include "measure/text/text_bench.h"

namespace sfi {

struct TextReport {
  std::string model;
  std::string device;
  int num_ranks = 1, group_size = 1;
  double peak_flops = 0;  // of all ranks together
  TextBenchSettings settings;
  std::vector<TextRun> runs;
  int64_t peak_memory_bytes = 0;  // of rank 0's process

  std::string as_table() const;
  std::string as_json() const;
};

}  // namespace sfi
