// A description of the machines to plan for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/sizes.h"

namespace sfi {

// Bandwidths are bytes a second in one direction, and latencies are seconds for one hop.
struct Hardware {
  std::string name;
  bool is_gpu = true;
  int ranks_per_host = 1;

  // Of each rank.
  int64_t gpu_memory = 0;
  double memory_bandwidth = 0;
  double peak = 0;                                    // operations a second
  double host_bandwidth = 0;                          // from host memory to the device
  double link_bandwidth = 0, link_latency = 0;        // to a rank on the same host
  double network_bandwidth = 0, network_latency = 0;  // to one on another

  // Of each host.
  int64_t host_memory = 0, disk_space = 0;
  double disk_bandwidth = 0;

  // Hosts are filled one after another.
  int num_hosts(int num_ranks) const {
    return static_cast<int>(ceil_div(num_ranks, ranks_per_host));
  }
  // The bounds leave out most of what a reduction between hosts costs, so a group that fails this
  // is recommended only if no smaller one fits.
  bool keeps_within_hosts(int num_ranks, int group_size) const {
    return num_ranks <= ranks_per_host || ranks_per_host % group_size == 0;
  }
  int num_local_ranks(int num_ranks) const { return std::min(num_ranks, ranks_per_host); }
};

// A rate or a latency, declared once for flags and reports.
struct HardwareRate {
  const char* name;
  const char* help;
  double Hardware::* value;
  double unit;  // of the flag
  double min;
};

std::span<const HardwareRate> hardware_rates();
std::vector<std::string> hardware_presets();

// A preset, and the figures that replace its own.
struct HardwareChoice {
  std::string preset = "h100";
  std::optional<int64_t> gpu_memory, host_memory, disk_space;
  std::optional<int> ranks_per_host;
  std::map<std::string, double> rates;  // by name, in the flags' units

  // Throws InputError if a figure is missing, or does not apply.
  Hardware resolve() const;
};

}  // namespace sfi
