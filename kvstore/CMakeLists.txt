sfi_library(kvstore PUBLIC sfi_kernels PRIVATE PkgConfig::XXHASH)
