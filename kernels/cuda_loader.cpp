#include "kernels/cuda_loader.h"

#include <dlfcn.h>

#include "common/machine.h"

namespace sfi {

bool driver_shows_gpu() {
  constexpr int kStubLibrary = 34;  // of the driver's CUresult
  constexpr int kNoDevice = 100;
  void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return false;
  const auto start = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  if (start == nullptr) return false;
  const int result = start(0);
  if (result == kStubLibrary || result == kNoDevice) return false;
  std::error_code error;
  return result == 0 || std::filesystem::exists("/dev/nvidiactl", error);
}

std::optional<std::filesystem::path> CudaLibrary::find_file() {
  std::error_code error;
  const auto folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  for (const char* name : {"libsfi_cuda.so", "../lib/sfi/libsfi_cuda.so"}) {
    if (std::filesystem::exists(folder / name, error)) return folder / name;
  }
  return std::nullopt;
}

CudaLibrary CudaLibrary::load() {
  if (const auto path = environment_variable("SFI_CUDA_LIBRARY")) return CudaLibrary(*path);
  // Loading cuBLAS takes a tenth of a second, so look for the driver first.
  if (::dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    refuse("this machine has no NVIDIA driver (libcuda.so.1): install one, or use --device cpu");
  }
  const std::optional<std::filesystem::path> path = find_file();
  if (!path) {
    refuse(
        "this build has no CUDA back end: install the sfi-cuda package, or use --device cpu; in a "
        "checkout, install the CUDA toolkit and NCCL, delete the build folder and build again");
  }
  return CudaLibrary(*path);
}

CudaLibrary::CudaLibrary(const std::filesystem::path& path)
    : handle_(::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    refuse(
        "the CUDA back end does not load ({}): put cuBLAS and NCCL on LD_LIBRARY_PATH, or use "
        "--device cpu",
        ::dlerror());
  }
}

void* CudaLibrary::find_address(const char* name) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr) refuse("the CUDA back end is from another build of sfi: build again");
  return address;
}

std::vector<std::string> CudaLibrary::list_gpus() const {
  std::vector<std::string> uuids;
  find<decltype(sfi_cuda_list_gpus)>("sfi_cuda_list_gpus")(uuids);
  return uuids;
}

std::unique_ptr<Device> CudaLibrary::open_device(int index) const {
  return std::unique_ptr<Device>(find<decltype(sfi_cuda_open_gpu)>("sfi_cuda_open_gpu")(index));
}

}  // namespace sfi
