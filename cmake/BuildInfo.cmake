# Defines sfi_build_info, which holds cli/version.h's kBuild. The build runs this file as a script
# to write its source.

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${LIST} sources)
  string(STRIP "${sources}" sources)
  set(hashes "")
  foreach(source IN LISTS sources)
    file(SHA256 ${source} hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 hash "${hashes}")
  string(SUBSTRING ${hash} 0 12 hash)
  file(WRITE ${OUTPUT} "#include \"cli/version.h\"\n"
       "const sfi::Build sfi::kBuild{\"${VERSION}\", \"${hash}\", \"${COMPILER}\", \"${CUDA}\"};\n")
  return()
endif()

block()
  set(patterns "")
  foreach(folder IN LISTS SFI_FOLDERS)
    foreach(extension h inc cpp cu cuh)
      list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.${extension})
    endforeach()
  endforeach()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(list_file ${CMAKE_CURRENT_BINARY_DIR}/sources.txt)
  file(CONFIGURE OUTPUT ${list_file} CONTENT "${sources}" @ONLY)

  set(cuda "")
  if(SFI_HAS_CUDA)
    list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
    set(cuda "${CUDAToolkit_VERSION}, for ${architectures}")
  endif()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/build_info.cpp)
  add_custom_command(
    OUTPUT ${source}
    COMMAND ${CMAKE_COMMAND} -DLIST=${list_file} -DOUTPUT=${source}
            -DVERSION=${PROJECT_VERSION} "-DCUDA=${cuda}"
            "-DCOMPILER=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
            -P ${CMAKE_CURRENT_LIST_FILE}
    DEPENDS ${sources} ${list_file} ${CMAKE_CURRENT_LIST_FILE}
    VERBATIM)
  # It does not exist until then, so clang-tidy must not look for it.
  add_library(sfi_build_info OBJECT ${source})
  target_link_libraries(sfi_build_info PRIVATE sfi_settings)
  set_target_properties(sfi_build_info PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endblock()
