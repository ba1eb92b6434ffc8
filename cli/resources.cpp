#include "cli/resources.h"

#include <malloc.h>

#include <algorithm>
#include <set>

#include "common/machine.h"

namespace sfi {

HostShare::HostShare(const std::vector<Placement>& placements, int rank) {
  const Placement& own = placements[rank];
  for (int other = 0; other < std::ssize(placements); ++other) {
    if (placements[other].host != own.host) continue;
    local_rank += int{other < rank};
    ++num_local_ranks;
    ranks_on_my_cpus +=
        int{std::ranges::find_first_of(own.cpus, placements[other].cpus) != own.cpus.end()};
  }
}

int HostShare::own_cpus() const {
  return std::max(static_cast<int>(allowed_cpus().size()) / ranks_on_my_cpus, 1);
}

int HostShare::default_threads(int num_cores, std::optional<double> cpu_quota) const {
  int threads = num_cores / ranks_on_my_cpus;
  if (cpu_quota) threads = std::min(threads, static_cast<int>(*cpu_quota / num_local_ranks));
  return std::max(threads, 1);
}

std::optional<int> choose_gpu(const std::vector<std::vector<std::string>>& visible,
                              int local_rank) {
  std::set<std::string> taken;
  for (int rank = 0; rank <= local_rank; ++rank) {
    const std::vector<std::string>& own = visible[rank];
    const auto gpu = std::ranges::find_if(own, [&](const auto& id) { return !taken.contains(id); });
    if (gpu == own.end()) continue;
    if (rank == local_rank) return static_cast<int>(gpu - own.begin());
    taken.insert(*gpu);
  }
  return std::nullopt;
}

void save_address_space() {
  constexpr int kNumArenas = 4;
  if (mappable_bytes()) ::mallopt(M_ARENA_MAX, kNumArenas);
}

}  // namespace sfi
