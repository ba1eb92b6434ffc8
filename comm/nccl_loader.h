#pragma once

#include "comm/control_channel.h"
#include "kernels/cuda_loader.h"

namespace sfi {

// The transport for a device that `library` opened. Every rank calls it.
std::unique_ptr<TensorTransport> open_nccl(const CudaLibrary& library, Device& device,
                                           ControlChannel& control, int group_size = 1);

struct NcclSetup {
  Device& device;
  ControlChannel& control;
  std::vector<int> group;  // the ranks of this one's group, by member
};

}  // namespace sfi

// In the CUDA back end. The caller owns the result.
extern "C" sfi::TensorTransport* sfi_cuda_open_nccl(const sfi::NcclSetup& setup);
