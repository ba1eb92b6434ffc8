// The CUDA back end is a library that is loaded at run time, so that one build runs with or without
// a GPU, and a run on the CPU pays nothing for NVIDIA's libraries.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "kernels/device.h"

namespace sfi {

// Whether NVIDIA's driver shows this process a GPU, or has one and is broken. It needs no back end.
bool driver_shows_gpu();

class CudaLibrary {
 public:
  // Beside the program, or where it is installed.
  static std::optional<std::filesystem::path> find_file();
  // Loads SFI_CUDA_LIBRARY, or that file. Throws InputError with what is missing.
  static CudaLibrary load();
  explicit CudaLibrary(const std::filesystem::path& path);

  // The UUIDs of the visible GPUs, of which there is at least one, and the GPU at an index among
  // them. Both throw InputError with the remedy.
  std::vector<std::string> list_gpus() const;
  std::unique_ptr<Device> open_device(int index) const;

  // One of the library's functions. It is never unloaded.
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(find_address(name));
  }

 private:
  void* find_address(const char* name) const;

  void* handle_;
};

}  // namespace sfi

extern "C" void sfi_cuda_list_gpus(std::vector<std::string>& uuids);
// The caller owns the result.
extern "C" sfi::Device* sfi_cuda_open_gpu(int index);
