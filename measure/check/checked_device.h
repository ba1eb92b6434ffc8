#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "measure/forwarding_device.h"

namespace sfi {

struct Agreement {
  int64_t num_values = 0;
  int64_t num_wrong = 0;
};

// The name that reports give to a kernel's version for a KV type.
inline std::string name_for_type(const std::string& kernel, KvType type) {
  return type == KvType::bf16 ? kernel : kernel + ", " + name_of(type);
}

// Runs every operation on a device and, from the same inputs, in the CPU's plain loops, and counts
// the values on which they differ by more than bf16 rounding. It waits after each, so it is slow.
class CheckedDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  // The counts so far, by kernel name.
  const std::map<std::string, Agreement>& agreements() const { return agreements_; }

  Weight load(const HostTensor& tensor) override;
  std::vector<Weight> load_stack(std::span<const HostTensor> tensors) override;
#define SFI_OPERATION(name, Args) void name(const Args& args) override;
#include "kernels/operations.inc"

 private:
  class Mirror;

  // Entries of `expected` that are NaN are not compared: the operation leaves them undefined.
  void compare(const std::string& kernel, std::span<const float> actual,
               std::span<const float> expected, double tolerance);
  void compare(const std::string& kernel, DeviceSpan<float> actual, DeviceSpan<float> expected,
               double tolerance);
  void count(const std::string& kernel, bool agrees);

  cpu::PlainDevice plain_;
  std::map<const void*, Weight> plain_weights_;
  std::vector<float> evidence_;  // host copy of the Selector's evidence, kept between its stages
  std::map<std::string, Agreement> agreements_;
};

}  // namespace sfi
