// What this process may use of its host.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace sfi {

// Empty if the variable is unset or empty.
std::optional<std::string> environment_variable(const char* name);

// The working folder if there is none.
std::filesystem::path home_folder();

std::string host_name();

// The CPUs in this process's affinity mask.
std::vector<int> allowed_cpus();

// How many physical cores those CPUs belong to.
int count_cores(const std::vector<int>& cpus);

int online_cpus();

// The tightest limits of a cgroup (version 1 or 2) and its ancestors.
struct CgroupLimits {
  std::optional<double> cpus;
  std::optional<int64_t> memory_bytes;  // not yet in use; the file cache counts as free
};

// `root` stands for "/".
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

// Memory that can be taken without swapping, within the cgroup's limit.
int64_t available_memory_bytes();

// What this process may still map under `ulimit -v` and `ulimit -d`, if either is set.
std::optional<int64_t> mappable_bytes();

int64_t peak_resident_bytes();

}  // namespace sfi
