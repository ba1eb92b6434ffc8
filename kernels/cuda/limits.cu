// Kernels that show what the GPU can do.
#include "common/random.h"
#include "kernels/cuda/block.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;

struct ReadLaunch {
  DeviceSpan<uint4> data;
  uint32_t* sink;  // keeps the compiler from dropping the work
};

__global__ void read_kernel(ReadLaunch p) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  uint32_t seen = 0;
  for (int64_t i = global_index(); i < p.data.size(); i += 4 * stride) {
    SFI_UNROLL
    for (int step = 0; step < 4; ++step) {
      const int64_t at = i + step * stride;
      const uint4 words = p.data.address()[at < p.data.size() ? at : i];
      seen += words.x ^ words.y ^ words.z ^ words.w;
    }
  }
  p.sink[global_index()] = seen;
}

__global__ void noise_kernel(DeviceSpan<Bf16> values) {
  constexpr float kRootOfThree = 1.7320508F;
  for (int64_t i = global_index(); i < values.size(); i += int64_t{gridDim.x} * kThreads) {
    const auto unit = static_cast<float>(random_unit(0, i));
    values.address()[i].bits = static_cast<uint16_t>(pack_bf16((2 * unit - 1) * kRootOfThree, 0));
  }
}

}  // namespace

void read_all(const Context& context, DeviceBytes bytes) {
  const int64_t blocks = int64_t{context.num_multiprocessors} * kBlocksPerMultiprocessor * 2;
  launch(context, read_kernel, {blocks}, kThreads, 0,
         {bytes.as<uint4>(), context.scratch_for<uint32_t>(blocks * kThreads)});
}

void fill_with_noise(const Context& context, DeviceSpan<Bf16> values) {
  launch(context, noise_kernel, {int64_t{context.num_multiprocessors} * kBlocksPerMultiprocessor},
         kThreads, 0, values);
}

// A new GPU may be running code that was compiled for an older one, which would not wait.
bool kernels_can_start_early() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(read_kernel)),
        "load the kernels");
  return attributes.ptxVersion >= 90;
}

}  // namespace sfi::cuda
