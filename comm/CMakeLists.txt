sfi_library(comm
  EXCEPT nccl.cpp  # a part of the CUDA back end
  PUBLIC sfi_kernels Boost::headers
  PRIVATE MPI::MPI_CXX PkgConfig::UCX ${CMAKE_DL_LIBS})
