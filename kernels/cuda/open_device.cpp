// Lists the GPUs and opens one, or says why it cannot.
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

cudaDeviceProp describe_gpu(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
  return properties;
}

}  // namespace
}  // namespace sfi::cuda

extern "C" void sfi_cuda_list_gpus(std::vector<std::string>& uuids) {
  using namespace sfi::cuda;
  uuids.resize(count_gpus());
  for (int index = 0; index < std::ssize(uuids); ++index) {
    const cudaDeviceProp properties = describe_gpu(index);
    for (const char byte : properties.uuid.bytes)
      uuids[index] += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  }
}

extern "C" sfi::Device* sfi_cuda_open_gpu(int index) {
  using namespace sfi::cuda;
  count_gpus();  // for its message, if there is none
  const cudaDeviceProp properties = describe_gpu(index);
  if (properties.major < kLeastMajorVersion) {
    sfi::refuse(
        "{} has compute capability {}.{}, and the kernels need 8.0 (A100, RTX 30) or later: choose "
        "another with CUDA_VISIBLE_DEVICES, or use --device cpu",
        properties.name, properties.major, properties.minor);
  }
  check(cudaSetDevice(index), "open the GPU");
  return new CudaDevice(properties);
}
