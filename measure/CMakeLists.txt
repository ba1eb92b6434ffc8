sfi_library(measure
  EXCEPT ^gpu_report/
  PUBLIC sfi_coordinator)

add_executable(sfi_gpu_summary gpu_report/summary.cpp)
target_link_libraries(sfi_gpu_summary PRIVATE sfi_common)
