// Takes the place of cudnn_attention.cpp in a build that found no cuDNN.
#include "kernels/cuda/library_attention.h"

namespace sfi::cuda {

std::unique_ptr<AttentionBackEnd> open_cudnn(Device& /*device*/, cudaStream_t /*stream*/,
                                             const LibraryShape& /*shape*/) {
  throw LibraryError("this build has no cuDNN; install 9.15 or later, and build again");
}

}  // namespace sfi::cuda
