# The CUDA back end's own sources, compiled by the host's compiler against stand-ins for NVIDIA's
# libraries. The program loads the result in place of libsfi_cuda.so.
find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS context)

set_source_files_properties(${SFI_CUDA_KERNELS} PROPERTIES
  LANGUAGE CXX SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-xc++;-fsanitize=alignment;-fno-sanitize-recover=all")
add_library(sfi_cuda_emulated MODULE
  cublas.cpp gpu.cpp nccl.cpp runtime.cpp threads.cpp warp.cpp
  ${SFI_CUDA_KERNELS} ${SFI_CUDA_HOST_SOURCES})
set_target_properties(sfi_cuda_emulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(sfi_cuda_emulated BEFORE PRIVATE include)
target_include_directories(sfi_cuda_emulated SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
if(SFI_HAS_CUDNN)
  target_sources(sfi_cuda_emulated PRIVATE cudnn.cpp)
  target_include_directories(sfi_cuda_emulated SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
endif()
target_compile_options(sfi_cuda_emulated PRIVATE -O3 -fno-strict-aliasing)
# It must call its own stand-ins even if the real libraries are loaded too.
target_link_options(sfi_cuda_emulated PRIVATE -fsanitize=alignment LINKER:-Bsymbolic-functions)
target_link_libraries(sfi_cuda_emulated PRIVATE
  sfi_settings fmt::fmt nlohmann_json::nlohmann_json Boost::context)
