# The CUDA back end: a library that the program loads at run time. It is built if the toolkit and
# NCCL are found, and takes the project's other code from the program that loads it.

file(GLOB SFI_CUDA_KERNELS CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
set(SFI_CUDA_HOST_SOURCES
  blas.cpp cuda_device.cpp handles.cpp library_attention.cpp open_device.cpp ../../comm/nccl.cpp)
list(TRANSFORM SFI_CUDA_HOST_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/kernels/cuda/)

set(SFI_HAS_CUDA OFF)
if(SFI_CUDA AND NOT SFI_SANITIZE)
  find_package(CUDAToolkit 12.3 QUIET)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    set(SFI_HAS_CUDA ON)
  else()
    message(STATUS "No CUDA toolkit (12.3 or later) with NCCL: building for the CPU only")
  endif()
endif()
if(NOT SFI_HAS_CUDA)
  return()
endif()

# Only cuDNN's header is needed: the library is loaded at run time, if it is there.
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(CUDNN_INCLUDE_DIR)
  file(STRINGS ${CUDNN_INCLUDE_DIR}/cudnn_graph.h SFI_HAS_CUDNN REGEX SDPA_FWD_PAGE_TABLE_KDESC)
endif()
if(SFI_HAS_CUDNN)
  list(APPEND SFI_CUDA_HOST_SOURCES ${PROJECT_SOURCE_DIR}/kernels/cuda/cudnn_attention.cpp)
else()
  message(STATUS "No cuDNN (9.15 or later): prefill attention will use the built-in kernel")
  list(APPEND SFI_CUDA_HOST_SOURCES ${PROJECT_SOURCE_DIR}/kernels/cuda/no_cudnn.cpp)
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # later GPUs compile sm_90's PTX
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real)
  endif()
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# CMake 3.25.1 does not know that nvcc takes C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

# Hopper's own instructions exist in no other architecture, earlier or later.
set(for_hopper ${PROJECT_SOURCE_DIR}/kernels/cuda/hopper_attention.cu)
set(for_all ${SFI_CUDA_KERNELS})
list(REMOVE_ITEM for_all ${for_hopper})
add_library(sfi_hopper OBJECT ${for_hopper})
set_target_properties(sfi_hopper PROPERTIES CUDA_ARCHITECTURES OFF POSITION_INDEPENDENT_CODE ON)
target_compile_options(sfi_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_link_libraries(sfi_hopper PRIVATE sfi_settings)

add_library(sfi_cuda MODULE ${for_all} $<TARGET_OBJECTS:sfi_hopper> ${SFI_CUDA_HOST_SOURCES})
set_target_properties(sfi_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The kernels share local names, and clang-tidy reads them as the emulator compiles them.
set_target_properties(sfi_cuda sfi_hopper PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(sfi_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
if(SFI_HAS_CUDNN)
  target_sources(sfi_cuda PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cuda/cudnn_api.cpp)
  target_include_directories(sfi_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
endif()
target_link_libraries(sfi_cuda PRIVATE
  sfi_settings fmt::fmt nlohmann_json::nlohmann_json CUDA::cudart_static CUDA::cublas ${NCCL_LIBRARY})
foreach(target sfi_cuda sfi_hopper)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills,-warn-lmem-usage>")
  if(SFI_WERROR)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-Werror;-Werror=all-warnings>")
  endif()
endforeach()
