#include "kernels/cpu/cpu_device.h"

#include "kernels/cpu/limits.h"

namespace sfi::cpu {

std::string CpuDevice::description() const {
  return fmt::format("CPU, {}, {} thread{}", kernels_.name(), num_threads(),
                     num_threads() == 1 ? "" : "s");
}

DeviceLimits CpuDevice::measure_limits(DeviceBytes scratch) {
  return measure_cpu_limits(*this, scratch, threads(), &kernels_);
}

std::vector<KernelSet> supported_kernel_sets() {
  std::vector<KernelSet> sets;
  for (const VectorKernels& vector : supported_vector_kernels()) {
    if (const auto bf16 = avx512_bf16_kernels(); bf16 && sets.empty())
      sets.push_back({vector, bf16});
    sets.push_back({vector, std::nullopt});
  }
  return sets;
}

std::unique_ptr<Device> make_cpu_device(int num_threads) {
  const std::vector<KernelSet> sets = supported_kernel_sets();
  if (sets.empty()) return std::make_unique<PlainDevice>(num_threads);
  return std::make_unique<CpuDevice>(sets.front(), num_threads);
}

}  // namespace sfi::cpu
