#pragma once

#include <cublas_v2.h>

#include "common/error.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/kernels.h"

namespace sfi::cuda {

// Matrix products through cuBLAS, in the weights' own type with sums in f32.
class Blas {
 public:
  Blas(Device& device, cudaStream_t stream);

  void linear(const Context& context, const LinearArgs& args);

 private:
  void multiply(const Weight& matrix, const void* input, const ProductOutput& output);
  void multiply_widened(const Context& context, const Weight& matrix, const void* input,
                        const ProductOutput& output);

  DeviceArray<std::byte> workspace_;
  DeviceArray<Bf16> widened_;
  Handle<cublasHandle_t, cublasDestroy> handle_;
};

}  // namespace sfi::cuda
