sfi_library(kernels
  EXCEPT ^cuda/
  PUBLIC sfi_model
  PRIVATE PkgConfig::HWY ${CMAKE_DL_LIBS})
# The kernels' loops over registers must be unrolled, and their copying loops vectorised.
target_compile_options(sfi_kernels PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O3>)
# These choose their own instruction sets.
set_source_files_properties(cpu/amx.cpp cpu/avx512_bf16.cpp cpu/simd.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Checks on their locals would keep the vectors out of registers, at dozens of times the cost.
if(SFI_SANITIZE MATCHES address)
  set_property(SOURCE cpu/avx512_bf16.cpp cpu/simd.cpp PROPERTY COMPILE_OPTIONS
    -O3 -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
endif()
