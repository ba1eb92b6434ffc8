#include "common/machine.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <set>
#include <utility>

#include "common/sizes.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

// A line such as "MemAvailable:  123 kB", in bytes.
int64_t proc_bytes(const char* file, const std::string& key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return std::strtoll(line.c_str() + key.size(), nullptr, 10) * kKiB;
  }
  return 0;
}

template <typename T>
void tighten(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

// Empty if the file is missing or says "max".
std::optional<int64_t> read_count(const fs::path& file) {
  if (int64_t count = 0; std::ifstream(file) >> count) return count;
  return std::nullopt;
}

// A cgroup's usage, without the file cache, which the kernel takes back when memory is needed.
int64_t cgroup_used_bytes(const fs::path& folder) {
  const std::optional<int64_t> version_one = read_count(folder / "memory.usage_in_bytes");
  int64_t used = version_one.value_or(read_count(folder / "memory.current").value_or(0));
  const std::string prefix = version_one ? "total_" : "";
  std::ifstream statistics(folder / "memory.stat");
  std::string key;
  for (int64_t bytes = 0; statistics >> key >> bytes;) {
    if (key == prefix + "active_file" || key == prefix + "inactive_file" ||
        key == "slab_reclaimable")
      used -= bytes;
  }
  return std::max<int64_t>(used, 0);
}

void read_limits(const fs::path& folder, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (const std::optional<int64_t> limit = read_count(folder / name))
      tighten(limits.memory_bytes, std::max<int64_t>(*limit - cgroup_used_bytes(folder), 0));
  }
  double quota = 0;
  double period = 0;
  if ((std::ifstream(folder / "cpu.max") >> quota >> period) ||
      ((std::ifstream(folder / "cpu.cfs_quota_us") >> quota) &&
       (std::ifstream(folder / "cpu.cfs_period_us") >> period))) {
    if (quota > 0) tighten(limits.cpus, quota / period);
  }
}

}  // namespace

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

fs::path home_folder() { return environment_variable("HOME").value_or("."); }

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<int> allowed_cpus() {
  cpu_set_t mask;
  const bool known = ::sched_getaffinity(0, sizeof mask, &mask) == 0;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < (known ? CPU_SETSIZE : online_cpus()); ++cpu) {
    if (!known || CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

int count_cores(const std::vector<int>& cpus) {
  std::set<int> first_siblings;
  for (const int cpu : cpus) {
    std::ifstream siblings(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    first_siblings.insert((siblings >> first) ? first : cpu);
  }
  return static_cast<int>(first_siblings.size());
}

int online_cpus() { return static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN)); }

CgroupLimits cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {  // ID:CONTROLLERS:PATH
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    fs::path folder = root / "sys/fs/cgroup" / line.substr(first + 1, second - first - 1);
    read_limits(folder, limits);
    for (const fs::path& part : fs::path(line.substr(second + 1)).relative_path()) {
      folder /= part;
      read_limits(folder, limits);
    }
  }
  return limits;
}

int64_t available_memory_bytes() {
  const int64_t on_host = proc_bytes("/proc/meminfo", "MemAvailable:");
  return std::min(on_host, cgroup_limits().memory_bytes.value_or(on_host));
}

std::optional<int64_t> mappable_bytes() {
  std::optional<int64_t> left;
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || !std::in_range<int64_t>(limit.rlim_cur)) continue;
    const int64_t mapped = proc_bytes("/proc/self/status", key);
    tighten(left, std::max<int64_t>(static_cast<int64_t>(limit.rlim_cur) - mapped, 0));
  }
  return left;
}

int64_t peak_resident_bytes() { return proc_bytes("/proc/self/status", "VmHWM:"); }

}  // namespace sfi
