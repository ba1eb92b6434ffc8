# Compiler settings shared by every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_ENABLE_EXPORTS ON)  # for the CUDA back end
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Sources are compiled in groups, which reads the libraries' headers far fewer times. So a name in an
# unnamed namespace must not clash with another in its target.
option(CMAKE_UNITY_BUILD "Compile sources in groups: faster from cold, slower after an edit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 24)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
                                  CCACHE_NOHASHDIR=1 ${CCACHE_PROGRAM})
endif()

add_library(sfi_settings INTERFACE)
target_include_directories(sfi_settings INTERFACE ${PROJECT_SOURCE_DIR})
# Sizes are signed 64-bit integers and option structs leave fields at their defaults, so the two
# warnings about those are off.
target_compile_options(sfi_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wconversion;-Wno-sign-conversion>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers;-fopenmp-simd>")
# GCC 12 reports overlapping copies in std::string that cannot happen (GCC bug 105329).
target_compile_options(sfi_settings INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>)
# Later ones take a reference into a document for one into the temporary JsonField that gave it.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(sfi_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
endif()
if(CMAKE_UNITY_BUILD)  # it takes an included source for a header
  target_compile_options(sfi_settings INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()
if(SFI_WERROR)
  target_compile_options(sfi_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
if(SFI_SANITIZE)
  target_compile_options(sfi_settings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SFI_SANITIZE};-fno-sanitize-recover=all>")
  target_link_options(sfi_settings INTERFACE -fsanitize=${SFI_SANITIZE})
endif()

# sfi_library(NAME [SOURCES ...] [EXCEPT regex] [PUBLIC ...] [PRIVATE ...]) defines the static library
# sfi_NAME, from every .cpp file under the present folder whose path does not match, and SOURCES.
function(sfi_library name)
  cmake_parse_arguments(ARG "" "EXCEPT" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(ARG_EXCEPT)
    list(FILTER sources EXCLUDE REGEX ${ARG_EXCEPT})
  endif()
  add_library(sfi_${name} STATIC ${sources} ${ARG_SOURCES})
  target_link_libraries(sfi_${name} PUBLIC sfi_settings ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
