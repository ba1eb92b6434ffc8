#include "kernels/cuda/cudnn_api.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "kernels/cuda/library_attention.h"

namespace sfi::cuda {

const CudnnApi& cudnn_api() {
  static const CudnnApi api = [] {
    void* library = ::dlopen("libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr)
      throw LibraryError(
          fmt::format("cuDNN does not load ({}); put it on LD_LIBRARY_PATH", ::dlerror()));
    const auto find = [&]<typename Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(::dlsym(library, name));
      if (function == nullptr) throw LibraryError(fmt::format("cuDNN has no {}", name));
    };
    CudnnApi found{};
    find(found.version, "cudnnGetVersion");
    find(found.error_string, "cudnnGetErrorString");
    find(found.create, "cudnnCreate");
    find(found.destroy, "cudnnDestroy");
    find(found.set_stream, "cudnnSetStream");
    find(found.create_descriptor, "cudnnBackendCreateDescriptor");
    find(found.destroy_descriptor, "cudnnBackendDestroyDescriptor");
    find(found.set_attribute, "cudnnBackendSetAttribute");
    find(found.get_attribute, "cudnnBackendGetAttribute");
    find(found.finalize, "cudnnBackendFinalize");
    find(found.execute, "cudnnBackendExecute");
    return found;
  }();
  return api;
}

}  // namespace sfi::cuda
