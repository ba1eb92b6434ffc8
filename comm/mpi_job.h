#pragma once

#include "comm/launch.h"

namespace sfi {

// Ranks that a launcher started: the ring runs over MPI, direct and control messages over UCX, all
// in host memory. It starts and finalises MPI, and only the thread that made it may use it.
Launch join_mpi_job(Seconds peer_timeout);

// What carries host memory to the next rank.
struct TransportNames {
  std::string ring, direct;
};

// Empty unless MPI started several ranks. The job must have opened its control transport.
std::optional<TransportNames> name_transports(const Job& job);

// Of the libraries that this process has loaded.
std::string mpi_version();
std::string ucx_version();

}  // namespace sfi
