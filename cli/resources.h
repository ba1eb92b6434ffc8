// A rank's fair share of its host.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sfi {

struct Placement {
  std::string host;
  std::vector<int> cpus;
};

struct HostShare {
  int local_rank = 0;
  int num_local_ranks = 0;
  int ranks_on_my_cpus = 0;  // with this one

  HostShare(const std::vector<Placement>& placements, int rank);

  // For work at start-up.
  int own_cpus() const;
  // `num_cores` is of this rank's CPUs; `cpu_quota` is the cgroup's, which the host's ranks share.
  int default_threads(int num_cores, std::optional<double> cpu_quota) const;
};

// Each of a host's ranks in turn takes the first GPU that it sees and that is not taken. `visible`
// has the UUIDs for each rank. The result is an index into that rank's, or empty if none is left.
std::optional<int> choose_gpu(const std::vector<std::vector<std::string>>& visible, int local_rank);

// Each thread's malloc arena takes 64 MiB of address space, so under `ulimit -v` threads share a
// few. Call it before many threads have started.
void save_address_space();

}  // namespace sfi
