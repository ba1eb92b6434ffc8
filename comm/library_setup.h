// Changes the defaults of UCX and Open MPI that do not suit this program. A setting that the user
// has made is kept. Call these before the process starts a thread.
#pragma once

namespace sfi {

// UCX takes SIGHUP for its debug mode as it loads, and logs to standard output. This undoes both.
void reclaim_from_ucx();

// Raises the limit on locked memory, which InfiniBand needs, and keeps the libraries out of a small
// /dev/shm. Call it before MPI starts.
void prepare_for_mpi();

}  // namespace sfi
