#include "comm/launch.h"

#include "comm/in_process.h"
#include "comm/library_setup.h"
#include "comm/mpi_job.h"
#include "common/machine.h"

namespace sfi {

bool is_under_mpirun() { return environment_variable("OMPI_COMM_WORLD_SIZE").has_value(); }

Launch join_job(Seconds peer_timeout) {
  reclaim_from_ucx();
  // Without a launcher, MPI_Init would fork a daemon, which fails where there is no ssh.
  if (is_under_mpirun() || environment_variable("PMIX_RANK")) return join_mpi_job(peer_timeout);
  if (const auto tasks = environment_variable("SLURM_STEP_NUM_TASKS"); tasks && *tasks != "1") {
    refuse(
        "srun started {} tasks without PMIx, so they cannot find each other: use `srun "
        "--mpi=pmix` or `mpirun`",
        *tasks);
  }
  return {std::move(make_in_process_jobs(1).front()),
          {{host_name()}, [](const std::string& own) { return std::vector{own}; }}};
}

bool is_first_task() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID"}) {
    if (const auto rank = environment_variable(name)) return *rank == "0";
  }
  return true;
}

}  // namespace sfi
