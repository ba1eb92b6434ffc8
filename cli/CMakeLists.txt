sfi_library(cli
  EXCEPT "^(flags/|command_line|main|version)"
  PUBLIC sfi_measure)

include(${PROJECT_SOURCE_DIR}/cmake/BuildInfo.cmake)
add_executable(sfi
  command_line.cpp main.cpp version.cpp
  flags/asking.cpp flags/measuring.cpp flags/node.cpp flags/serving.cpp)
target_link_libraries(sfi PRIVATE sfi_cli sfi_build_info CLI11::CLI11)
if(TARGET sfi_cuda)
  add_dependencies(sfi sfi_cuda)
endif()
