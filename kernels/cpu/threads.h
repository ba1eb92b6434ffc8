// The CPU kernels' threads and their private memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/parallel.h"
#include "common/sizes.h"

namespace sfi::cpu {

// Floats on a cache-line boundary. It keeps its largest size.
class Scratch {
 public:
  // The contents are unspecified, and earlier pointers may dangle.
  float* get(int64_t size) {
    if (size + kLineFloats > std::ssize(floats_)) floats_.resize(size + kLineFloats);
    const auto misalignment = reinterpret_cast<uintptr_t>(floats_.data()) / sizeof(float);
    return floats_.data() + (kLineFloats - misalignment % kLineFloats) % kLineFloats;
  }

  static constexpr int64_t kLineFloats = 16;

 private:
  std::vector<float> floats_;
};

class Threads {
 public:
  explicit Threads(int count) : scratch_(count) {}

  int count() const { return static_cast<int>(scratch_.size()); }

  // Calls `run(task, scratch)` for each task below `num_tasks`, in any order. It must not throw.
  template <typename Run>
  void for_each(int64_t num_tasks, Run run) {
    parallel_for(count(), num_tasks,
                 [&](int64_t task, int thread) { run(task, scratch_[thread]); });
  }

  // Calls `run(begin, end, scratch)` for ranges of at most `grain` that cover [0, size).
  template <typename Run>
  void for_ranges(int64_t size, int64_t grain, Run run) {
    for_each(ceil_div(size, grain), [&](int64_t task, Scratch& scratch) {
      run(task * grain, std::min(size, (task + 1) * grain), scratch);
    });
  }

 private:
  std::vector<Scratch> scratch_;
};

}  // namespace sfi::cpu
