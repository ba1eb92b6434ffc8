cmake_minimum_required(VERSION 3.25)
project(sfi VERSION 0.1.0 LANGUAGES C CXX)

option(SFI_BUILD_TESTS "Build the tests" OFF)
option(SFI_CUDA "Build the CUDA back end if the toolkit is found" ON)
option(SFI_WERROR "Treat compiler warnings as errors" OFF)
set(SFI_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
add_subdirectory(cmake/xgrammar)

# Each folder uses only the folders before it.
set(SFI_FOLDERS common documents text model kernels comm kvstore worker coordinator measure cli)
foreach(folder IN LISTS SFI_FOLDERS)
  add_subdirectory(${folder})
endforeach()
include(cmake/Install.cmake)

if(SFI_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
