find_package(GTest CONFIG REQUIRED)
find_path(SIMDE_INCLUDE_DIR simde/x86/avx512/dpbf16.h REQUIRED)

# The AVX512-BF16 and AMX kernels again, for any processor.
add_library(sfi_emulated_avx512 OBJECT ${PROJECT_SOURCE_DIR}/kernels/cpu/avx512_bf16.cpp
                                       ${PROJECT_SOURCE_DIR}/kernels/cpu/amx.cpp)
target_link_libraries(sfi_emulated_avx512 PRIVATE sfi_kernels)
target_include_directories(sfi_emulated_avx512 SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
target_compile_definitions(sfi_emulated_avx512 PRIVATE SFI_EMULATE_AVX512 SFI_EMULATE_AMX)
target_compile_options(sfi_emulated_avx512 PRIVATE -Wno-psabi
                       -include ${CMAKE_CURRENT_SOURCE_DIR}/support/emulated_amx.h)
# clang-tidy reads the real version: this SIMDe and clang disagree on the bf16 types.
set_target_properties(sfi_emulated_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)

sfi_library(test_support
  SOURCES $<TARGET_OBJECTS:sfi_emulated_avx512>
  EXCEPT "^(comm|cuda|device|emulator|fuzz|jinja|tools|unit)/"
  PUBLIC sfi_measure)
if(SFI_HAS_CUDA)
  add_subdirectory(emulator)
  set_property(SOURCE support/devices.cpp PROPERTY COMPILE_DEFINITIONS SFI_TESTS_CUDA)
endif()

# One suite of Communicator tests, for every transport.
add_library(sfi_communicator_suite OBJECT comm/communicator_test.cpp comm/group_test.cpp)
target_link_libraries(sfi_communicator_suite PUBLIC sfi_test_support GTest::gmock)

add_executable(sfi_unit_tests
  comm/control_channel_test.cpp comm/thread_world.cpp comm/watchdog_test.cpp
  cuda/graph_test.cpp cuda/slow_step_test.cpp
  device/attention_test.cpp device/linear_test.cpp device/rows_test.cpp device/sampling_test.cpp
  device/experts_test.cpp device/int8_test.cpp device/selector_test.cpp device/support_test.cpp
  device/gather_test.cpp device/recall_test.cpp device/share_sampling_test.cpp
  unit/checkpoint_test.cpp unit/common_test.cpp unit/config_test.cpp unit/documents_test.cpp
  unit/draft_policy_test.cpp unit/exact_test.cpp
  unit/engine_test.cpp unit/job_store_test.cpp unit/channel_parser_test.cpp unit/output_parser_test.cpp
  unit/answer_checks_test.cpp unit/expert_model_test.cpp unit/families_test.cpp unit/plan_test.cpp
  unit/page_file_test.cpp unit/page_store_test.cpp unit/stored_pages_test.cpp unit/tiers_test.cpp
  unit/parallel_test.cpp unit/ranks_test.cpp unit/recall_test.cpp unit/resources_test.cpp unit/scheduler_test.cpp unit/text_stream_test.cpp
  unit/tokenizer_test.cpp unit/trace_test.cpp unit/traffic_test.cpp unit/trigger_test.cpp
  unit/split_test.cpp unit/groups_test.cpp unit/states_test.cpp device/state_test.cpp
  device/sparse_test.cpp unit/amx_test.cpp unit/lone_chunks_test.cpp)
target_link_libraries(sfi_unit_tests PRIVATE sfi_cli sfi_communicator_suite GTest::gmock_main)

add_executable(sfi_mpi_tests comm/mpi_world.cpp)
target_link_libraries(sfi_mpi_tests PRIVATE sfi_communicator_suite)

add_executable(sfi_replay tools/replay.cpp)
target_link_libraries(sfi_replay PRIVATE sfi_test_support)

foreach(half 0 1)
  add_test(NAME unit_${half} COMMAND sfi_unit_tests --gtest_brief=1)
  set_tests_properties(unit_${half} PROPERTIES
                       ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()
foreach(ranks 2 3)
  add_test(NAME mpi_${ranks}_ranks
           COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun -np ${ranks} $<TARGET_FILE:sfi_mpi_tests>)
endforeach()
add_test(NAME mpi_over_tcp
         COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun -np 3 --mca pml ob1 --mca btl self,tcp
                 --mca btl_tcp_if_include lo -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=lo
                 $<TARGET_FILE:sfi_mpi_tests>)
if(SFI_HAS_CUDA)
  add_test(NAME emulated_hopper
           COMMAND sfi_unit_tests --gtest_brief=1 --gtest_filter=*Attention.*/EmulatedCuda:-*Int8*)
  set_tests_properties(emulated_hopper PROPERTIES ENVIRONMENT SFI_EMULATOR_GPU=hopper)
  add_test(NAME mpi_with_emulated_nccl
           COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun -np 3
                   -x SFI_CUDA_LIBRARY=$<TARGET_FILE:sfi_cuda_emulated>
                   $<TARGET_FILE:sfi_mpi_tests> cuda)
endif()
# Ranks spin while they wait, and would starve another test.
get_property(mpi_tests DIRECTORY PROPERTY TESTS)
list(FILTER mpi_tests INCLUDE REGEX "^mpi_")
set_tests_properties(${mpi_tests} PROPERTIES RUN_SERIAL ON)

add_subdirectory(jinja)
add_subdirectory(fuzz)
