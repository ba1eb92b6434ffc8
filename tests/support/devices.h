// Every back end that this machine can run.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "comm/nccl_loader.h"

namespace sfi::test {

struct DeviceKind {
  std::string name;
  std::function<std::unique_ptr<Device>(int num_threads)> make;
  std::optional<CudaLibrary> cuda;
  bool rounds_operands = false;  // to bf16, before a matrix product

  std::unique_ptr<TensorTransport> open_tensors(Job& job, Device& device, ControlChannel& control,
                                                int group_size = 1) const {
    return cuda ? open_nccl(*cuda, device, control, group_size) : job.open_tensors(device, control);
  }
  // Ranks that are threads can each have such a device.
  bool is_plentiful() const { return name != "Cuda"; }
};

inline std::ostream& operator<<(std::ostream& out, const DeviceKind& kind) {
  return out << kind.name;
}

// The CPU's fastest kernels come first, and the plain twin is not among them. "Cuda" is a real GPU.
const std::vector<DeviceKind>& device_kinds();

// Null if this machine or build lacks it.
const DeviceKind* find_device_kind(const std::string& name);

DeviceKind plain_device_kind();

// The fastest whose products stay in f32, for tests that must see small differences.
const DeviceKind& precise_device_kind();

}  // namespace sfi::test
