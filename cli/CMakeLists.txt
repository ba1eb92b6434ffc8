sfi_library(cli
  SOURCES
    api_key.cpp batch_command.cpp batch_input.cpp batch_output.cpp bench_command.cpp cache_command.cpp
    check_command.cpp documents.cpp folder_files.cpp gitignore.cpp
    job_client.cpp job_commands.cpp node.cpp question.cpp resources.cpp
    eval_command.cpp plan_command.cpp run_command.cpp sameness.cpp serve_command.cpp stop_signals.cpp
    text_bench_command.cpp tiers.cpp
  PUBLIC sfi_measure)

include(${PROJECT_SOURCE_DIR}/cmake/BuildInfo.cmake)
add_executable(sfi
  command_line.cpp main.cpp version.cpp
  flags/asking.cpp flags/measuring.cpp flags/node.cpp flags/serving.cpp)
target_link_libraries(sfi PRIVATE sfi_cli sfi_build_info CLI11::CLI11)
if(TARGET sfi_cuda)
  add_dependencies(sfi sfi_cuda)
endif()
