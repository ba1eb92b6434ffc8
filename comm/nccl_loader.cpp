#include "comm/nccl_loader.h"

#include "comm/mesh.h"

namespace sfi {

std::unique_ptr<TensorTransport> open_nccl(const CudaLibrary& library, Device& device,
                                           ControlChannel& control, int group_size) {
  const Mesh mesh(control.hosts(), {group_size});
  const auto open = library.find<decltype(sfi_cuda_open_nccl)>("sfi_cuda_open_nccl");
  return std::unique_ptr<TensorTransport>(
      open({device.back_end(), control, mesh.members_of(mesh.group_of(control.rank()))}));
}

}  // namespace sfi
