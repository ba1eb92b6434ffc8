sfi_library(kernels
  SOURCES
    cpu/attention.cpp cpu/avx512_bf16.cpp cpu/cpu_device.cpp cpu/decode_attention.cpp
    cpu/expert_mixer.cpp cpu/flash_attention.cpp cpu/kernel_set.cpp cpu/limits.cpp cpu/linear.cpp
    cpu/plain_attention.cpp cpu/plain_device.cpp cpu/plain_experts.cpp cpu/plain_linear.cpp
    cpu/plain_selector.cpp cpu/plain_support.cpp
    cpu/sampling.cpp cpu/selector.cpp cpu/simd.cpp cpu/stored_rows.cpp cpu/top_k.cpp cuda_loader.cpp
  PUBLIC sfi_model OpenMP::OpenMP_CXX
  PRIVATE PkgConfig::HWY ${CMAKE_DL_LIBS})
# The kernels' loops over registers must be unrolled, and their copying loops vectorised.
target_compile_options(sfi_kernels PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O3>)
# These two choose their own instruction sets.
set_source_files_properties(cpu/avx512_bf16.cpp cpu/simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Checks on their locals would keep the vectors out of registers, at dozens of times the cost.
if(SFI_SANITIZE MATCHES address)
  set_property(SOURCE cpu/avx512_bf16.cpp cpu/simd.cpp PROPERTY COMPILE_OPTIONS
    -O3 -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
endif()
