#pragma once

#include <cublas_v2.h>

#include "common/error.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/kernels.h"

namespace sfi::cuda {

// Matrix products in the weights' own type, with sums in f32: through cuBLAS, but for a few rows.
class Blas {
 public:
  Blas(Device& device, cudaStream_t stream);

  void linear(const Context& context, const LinearArgs& args);
  void mlp(const Context& context, const MlpArgs& args);
  // `input` is a dense matrix of the operand type.
  void multiply(const Context& context, const Weight& matrix, const void* input,
                const ProductOutput& output);

 private:
  void multiply_stored(const Weight& matrix, const void* input, const ProductOutput& output);
  void multiply_each(const Context& context, const LinearArgs& args);

  DeviceArray<std::byte> workspace_;
  DeviceArray<Bf16> widened_;
  Handle<cublasHandle_t, cublasDestroy> handle_;
};

}  // namespace sfi::cuda
