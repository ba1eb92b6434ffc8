#include "tests/support/devices.h"

#include <algorithm>
#include <cctype>

#include "common/machine.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/support/emulated_kernels.h"

namespace sfi::test {
namespace {

DeviceKind cpu_kind(std::string name, const cpu::KernelSet& kernels) {
  std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0; });
  return {name,
          [kernels](int threads) { return std::make_unique<cpu::CpuDevice>(kernels, threads); },
          std::nullopt, kernels.rounds_operands()};
}

[[maybe_unused]] DeviceKind cuda_kind(const std::string& name, const CudaLibrary& library) {
  return {name, [library](int) { return library.open_device(0); }, library, true};
}

void add_cuda_kinds([[maybe_unused]] std::vector<DeviceKind>& kinds) {
#ifdef SFI_TESTS_CUDA
  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path();
  kinds.push_back(cuda_kind("EmulatedCuda", CudaLibrary(folder / "libsfi_cuda_emulated.so")));
  try {
    const DeviceKind real = cuda_kind("Cuda", CudaLibrary::load());
    real.make(1);
    kinds.push_back(real);
  } catch (const InputError&) {
    // There is no GPU. A run that asks for one must not pass for want of tests.
    if (environment_variable("SFI_REQUIRE_DEVICE") == "Cuda") throw;
  }
#endif
}

}  // namespace

const std::vector<DeviceKind>& device_kinds() {
  static const std::vector<DeviceKind> kinds = [] {
    const std::vector<cpu::KernelSet> sets = cpu::supported_kernel_sets();
    std::vector<DeviceKind> all;
    all.reserve(sets.size() + 2);
    for (const cpu::KernelSet& set : sets) all.push_back(cpu_kind(set.name(), set));
    all.push_back(
        cpu_kind("EmulatedAVX512BF16", {sets.at(0).vector, cpu::emulated_avx512_bf16_kernels()}));
    all.push_back(cpu_kind(
        "EmulatedAMX", {.vector = sets.at(0).vector,
                        .tiles = cpu::emulated_amx_kernels(cpu::emulated_avx512_bf16_kernels())}));
    add_cuda_kinds(all);
    return all;
  }();
  return kinds;
}

const DeviceKind* find_device_kind(const std::string& name) {
  const auto found = std::ranges::find(device_kinds(), name, &DeviceKind::name);
  return found == device_kinds().end() ? nullptr : &*found;
}

DeviceKind plain_device_kind() {
  return {"Plain", [](int threads) { return std::make_unique<cpu::PlainDevice>(threads); }};
}

const DeviceKind& precise_device_kind() {
  return *std::ranges::find(device_kinds(), false, &DeviceKind::rounds_operands);
}

}  // namespace sfi::test
