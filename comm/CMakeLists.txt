sfi_library(comm
  SOURCES
    assembly.cpp communicator.cpp control_channel.cpp fuse.cpp host_links.cpp hosts.cpp
    in_process.cpp launch.cpp library_setup.cpp mpi_job.cpp nccl_loader.cpp pulse.cpp ucx.cpp
    watchdog.cpp
  PUBLIC sfi_kernels
  PRIVATE MPI::MPI_CXX PkgConfig::UCX ${CMAKE_DL_LIBS})
