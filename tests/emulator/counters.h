#pragma once

#include <cstdint>

namespace sfi::emulator {

// What the calling thread has asked of its GPU so far.
struct Counters {
  int64_t graphs_launched, kernels_launched, allocations, nccl_groups;
  int64_t waits;             // those that found work queued
  int64_t nccl_collectives;  // outside graphs, or as they are recorded
};

}  // namespace sfi::emulator

extern "C" void sfi_emulator_counters(sfi::emulator::Counters* counters);
