// A rank's fair share of its host.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sfi {

// Where a rank runs.
struct Placement {
  std::string host;
  std::vector<int> cpus;
};

struct HostShare {
  int local_rank = 0;
  int num_local_ranks = 0;
  int ranks_on_my_cpus = 0;  // including this rank

  HostShare(const std::vector<Placement>& placements, int rank);

  // This rank's share of its CPUs, which sets the number of threads for work at start-up.
  int own_cpus() const;
  // `num_cores` counts this rank's physical cores. The host's ranks share the cgroup's `cpu_quota`.
  int default_threads(int num_cores, std::optional<double> cpu_quota) const;
};

// Assigns GPUs on one host: each rank in turn takes the first free GPU that it sees. `visible` has
// each local rank's UUIDs. Returns an index into `visible[local_rank]`, or nothing if none is free.
std::optional<int> choose_gpu(const std::vector<std::vector<std::string>>& visible, int local_rank);

// Limits the number of malloc arenas under `ulimit -v` or `-d`, since each takes 64 MiB of address
// space. Call it before starting threads.
void save_address_space();

}  // namespace sfi
