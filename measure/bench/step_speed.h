// Times each kernel of each kind of step alone, on one device, with a model's own weights.
#pragma once

#include <string>
#include <vector>

#include "measure/bench/bench.h"

namespace sfi {

struct KernelTime {
  std::string step, kernel;
  int64_t context = 0, batch = 1;
  int64_t rows = 0;  // of each sequence in a step
  // In all layers; for a prefill, in all of its steps.
  double seconds = 0;
  double bytes = 0, flops = 0;  // that the kernel cannot do without

  bool is_bound_by_memory(const DeviceLimits& limits) const {
    return bytes / limits.bytes_per_second >= flops / limits.flops;
  }
  double share_of(const DeviceLimits& limits) const {
    return std::max(bytes / limits.bytes_per_second, flops / limits.flops) / seconds;
  }
};

// For the prefills, contexts and batches of `rows`. No engine may be holding the device's memory.
std::vector<KernelTime> time_step_kernels(Device& device, const HeldModel& model,
                                          const SfiOptions& options,
                                          std::span<const BenchRow> rows);

}  // namespace sfi
