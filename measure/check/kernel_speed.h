#pragma once

#include <string>
#include <vector>

#include "kernels/device.h"

namespace sfi {

struct KernelSpeed {
  std::string kernel;
  bool bound_by_memory;
  double rate;  // bytes or operations a second
};

// Times the costly kernels on the heads of an 8B model, with sizes that suit the device's `limits`.
std::vector<KernelSpeed> time_kernels(Device& device, const DeviceLimits& limits);

// The median of three runs, after one that loads kernels and sizes scratch. `prepare` is not timed.
double median_seconds(
    Device& device, const std::function<void()>& timed,
    const std::function<void()>& prepare = [] {});

}  // namespace sfi
