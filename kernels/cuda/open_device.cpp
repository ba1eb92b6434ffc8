// Finds this rank's GPU, or says why it cannot.
#include "common/machine.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda_loader.h"

namespace sfi::cuda {
namespace {

constexpr int kLeastMajorVersion = 8;

// The runtime numbers only the GPUs that CUDA_VISIBLE_DEVICES names.
int count_gpus() {
  int count = 0;  // not written on failure
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    refuse(
        "the NVIDIA driver supports CUDA {}.{}, and this build needs {}: update the driver, or "
        "build with an older toolkit",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess || count == 0) {
    refuse("CUDA finds no GPU ({}): check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
           cudaGetErrorString(status));
  }
  return count;
}

}  // namespace
}  // namespace sfi::cuda

extern "C" sfi::Device* sfi_cuda_open_device(const sfi::LocalRank& rank) {
  using namespace sfi::cuda;
  const int count = count_gpus();
  // NCCL lets ranks share a GPU if it takes each for another host's. That is only good for tests.
  if (rank.count > count && !sfi::environment_variable("NCCL_HOSTID")) {
    sfi::refuse(
        "{} ranks on this host see {} GPU(s): start one rank for each GPU, and let every rank see "
        "all of them in CUDA_VISIBLE_DEVICES",
        rank.count, count);
  }
  const int index = rank.index % count;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
  if (properties.major < kLeastMajorVersion) {
    sfi::refuse(
        "{} has compute capability {}.{}, and the kernels need 8.0 (A100, RTX 30) or later: choose "
        "another with CUDA_VISIBLE_DEVICES, or use --device cpu",
        properties.name, properties.major, properties.minor);
  }
  check(cudaSetDevice(index), "open the GPU");
  return new CudaDevice(properties);
}
