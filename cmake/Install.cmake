# `cmake --install`, and the Debian packages that `cpack` makes: sfi, and sfi-cuda for GPUs.

# Unless it links with the final run path, CMake pads that with an empty entry, which makes the
# loader search the working folder.
set(SFI_RUN_PATH INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(sfi PROPERTIES ${SFI_RUN_PATH})
install(TARGETS sfi DESTINATION bin COMPONENT main)
install(PROGRAMS cluster/launch DESTINATION bin RENAME sfi-launch COMPONENT main)
install(FILES cluster/grafana.json cluster/sfi.sbatch DESTINATION share/sfi COMPONENT main)
install(FILES cluster/sfi.service DESTINATION lib/systemd/system COMPONENT main)
install(FILES CHANGELOG.md CONTRIBUTING.md README.md DESTINATION share/doc/sfi COMPONENT main)
install(DIRECTORY docs DESTINATION share/doc/sfi COMPONENT main)
# Left to itself, CPack takes a lone component for none, and drops its dependencies.
set(CPACK_COMPONENTS_ALL main)
if(TARGET sfi_cuda)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
  set_target_properties(sfi_cuda PROPERTIES ${SFI_RUN_PATH})
  install(TARGETS sfi_cuda DESTINATION lib/sfi COMPONENT cuda)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The sfi project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Long-context inference server for MPI clusters")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME sfi)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "Serves Hugging Face checkpoints by Slow-Fast Inference.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS
    "ca-certificates, iproute2, openmpi-bin, poppler-data, poppler-utils")

# NVIDIA's libraries come from its own repository or its installer, so apt cannot insist on them.
set(CPACK_DEBIAN_CUDA_PACKAGE_NAME sfi-cuda)
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The back end for NVIDIA GPUs.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "sfi (= ${PROJECT_VERSION})")
set(CPACK_DEBIAN_CUDA_PACKAGE_RECOMMENDS
    "libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}, libnccl2")
include(CPack)
