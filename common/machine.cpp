#include "common/machine.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <set>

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
  if (value > 0) limit = std::min(limit.value_or(value), value);
}

// A file that is missing or says "max" fails to read, and leaves the limit alone.
void read_limits(const fs::path& folder, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(folder / name) >> bytes) {
      tighten(limits.memory_bytes, bytes);
    }
  }
  double quota = 0;
  double period = 0;
  if ((std::ifstream(folder / "cpu.max") >> quota >> period) ||
      ((std::ifstream(folder / "cpu.cfs_quota_us") >> quota) &&
       (std::ifstream(folder / "cpu.cfs_period_us") >> period))) {
    tighten(limits.cpus, quota / period);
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

int64_t peak_resident_bytes() { return proc_bytes("/proc/self/status", "VmHWM:"); }

}  // namespace sfi
