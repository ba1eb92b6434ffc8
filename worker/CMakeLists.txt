sfi_library(worker PUBLIC sfi_comm sfi_kvstore)
