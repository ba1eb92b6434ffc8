#include "measure/plan/hardware.h"

#include <fmt/ranges.h>

#include <array>

#include "common/error.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr double kGiga = 1e9, kTera = 1e12, kMicro = 1e-6;
constexpr int64_t kTerabyte = 1'000'000'000'000;

// What surrounds the ranks. docs/sizing.md says where each figure comes from.
struct HostPreset {
  int ranks;
  double pcie_gbs, link_gbs, link_us, network_gbs;
  int64_t memory_gib, disk_tb;
  double disk_gbs;
};

struct DevicePreset {
  const char* name;
  int64_t memory_gib;  // that a program can use; 0 for a CPU
  double memory_gbs, peak_tflops;
  HostPreset host;
};

constexpr double kNetworkMicroseconds = 2.7;
constexpr HostPreset kBlackwellHost{8, 64, 900, 0.6, 50, 2048, 30, 56};
constexpr HostPreset kHopperHost{8, 64, 450, 0.6, 50, 2048, 30, 56};
constexpr HostPreset kAmpereHost{8, 32, 300, 0.6, 25, 1024, 15, 28};
constexpr HostPreset kPcieHost{4, 32, 32, 1, 12.5, 512, 4, 7};
constexpr HostPreset kDesktopHost{2, 32, 32, 1, 1.25, 128, 2, 7};
constexpr HostPreset kCpuHost{2, 0, 0, 0, 12.5, 0, 2, 7};

constexpr std::array<DevicePreset, 9> kDevicePresets{{
    {"h100", 79, 3350, 989.4, kHopperHost},
    {"h200", 139, 4800, 989.4, kHopperHost},
    {"b200", 178, 8000, 2250, kBlackwellHost},
    {"a100", 79, 2039, 312, kAmpereHost},
    {"a100-40gb", 39, 1555, 312, kAmpereHost},
    {"l40s", 44, 864, 366.5, kPcieHost},
    {"l4", 22, 300, 121, kPcieHost},
    {"rtx4090", 23, 1008, 165.2, kDesktopHost},
    {"cpu", 0, 0, 0, kCpuHost},
}};

constexpr double kLeastRate = 1e-6;
constexpr std::array<HardwareRate, 8> kHardwareRates{{
    {"memory_bandwidth", "GB/s at which a rank reads its memory", &Hardware::memory_bandwidth,
     kGiga, kLeastRate},
    {"peak", "TFLOP/s of a rank, in dense bf16", &Hardware::peak, kTera, kLeastRate},
    {"host_bandwidth", "GB/s from host memory to a device", &Hardware::host_bandwidth, kGiga,
     kLeastRate},
    {"disk_bandwidth", "GB/s at which a host reads its disks", &Hardware::disk_bandwidth, kGiga,
     kLeastRate},
    {"link_bandwidth", "GB/s, one way, between two ranks on a host", &Hardware::link_bandwidth,
     kGiga, kLeastRate},
    {"link_latency", "Microseconds for that hop", &Hardware::link_latency, kMicro, 0},
    {"network_bandwidth", "GB/s, one way, from a rank to another host",
     &Hardware::network_bandwidth, kGiga, kLeastRate},
    {"network_latency", "Microseconds for that hop", &Hardware::network_latency, kMicro, 0},
}};

// Processors differ too much for a preset. Their other copies go through the same memory.
void complete_cpu(const HardwareChoice& choice, Hardware& cpu) {
  if (choice.gpu_memory) refuse("--gpu-memory does not apply to --hardware cpu: use --host-memory");
  if (!choice.host_memory || cpu.memory_bandwidth == 0 || cpu.peak == 0) {
    refuse(
        "--hardware cpu needs --host-memory, and each rank's --memory-bandwidth and --peak: `sfi "
        "bench` measures those two, for all its ranks together");
  }
  if (cpu.host_bandwidth == 0) cpu.host_bandwidth = cpu.memory_bandwidth;
  if (cpu.link_bandwidth == 0) cpu.link_bandwidth = cpu.memory_bandwidth;
}

}  // namespace

std::span<const HardwareRate> hardware_rates() { return kHardwareRates; }

std::vector<std::string> hardware_presets() {
  std::vector<std::string> names;
  names.reserve(kDevicePresets.size());
  for (const DevicePreset& device : kDevicePresets) names.emplace_back(device.name);
  return names;
}

Hardware HardwareChoice::resolve() const {
  const auto* device = std::ranges::find(kDevicePresets, preset, &DevicePreset::name);
  if (device == kDevicePresets.end()) {
    refuse("--hardware {} is not a preset: take the nearest of {}, and change its figures by flags",
           excerpt(preset), fmt::join(hardware_presets(), ", "));
  }
  const HostPreset& host = device->host;
  Hardware hardware{.name = preset,
                    .is_gpu = device->memory_gib > 0,
                    .ranks_per_host = ranks_per_host.value_or(host.ranks),
                    .gpu_memory = gpu_memory.value_or(device->memory_gib * kGiB),
                    .memory_bandwidth = device->memory_gbs * kGiga,
                    .peak = device->peak_tflops * kTera,
                    .host_bandwidth = host.pcie_gbs * kGiga,
                    .link_bandwidth = host.link_gbs * kGiga,
                    .link_latency = host.link_us * kMicro,
                    .network_bandwidth = host.network_gbs * kGiga,
                    .network_latency = kNetworkMicroseconds * kMicro,
                    .host_memory = host_memory.value_or(host.memory_gib * kGiB),
                    .disk_space = disk_space.value_or(host.disk_tb * kTerabyte),
                    .disk_bandwidth = host.disk_gbs * kGiga};
  for (const HardwareRate& rate : kHardwareRates) {
    if (const auto given = rates.find(rate.name); given != rates.end())
      hardware.*rate.value = given->second * rate.unit;
  }
  if (!hardware.is_gpu) complete_cpu(*this, hardware);
  return hardware;
}

}  // namespace sfi
