// Stand-ins for cuBLAS, declared by NVIDIA's own header. Matrices are column-major.
#include <cublas_v2.h>

#include "common/numbers.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/threads.h"

using sfi::emulator::Gpu;
using sfi::emulator::require;

struct cublasContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

// An operand as `count` vectors of `depth` elements, over which the product sums.
struct Operand {
  const void* data;
  sfi::DType type;
  int64_t count, depth, leading;
  bool depth_is_contiguous;

  bool fits() const { return leading >= (depth_is_contiguous ? depth : count); }

  size_t bytes() const {
    const int64_t last =
        depth_is_contiguous ? (count - 1) * leading + depth : (depth - 1) * leading + count;
    return last * sfi::size_of(type);
  }

  std::vector<float> widen() const {
    std::vector<float> values(count * depth);
    sfi::with_elements(type, data, [&](const auto* elements) {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t k = 0; k < depth; ++k) {
          values[i * depth + k] =
              sfi::to_float(elements[depth_is_contiguous ? i * leading + k : k * leading + i]);
        }
      }
    });
    return values;
  }
};

void store(float value, float& to) { to = value; }
void store(float value, sfi::Bf16& to) { to = sfi::to_bf16(value); }

template <typename T>
void multiply(const Operand& a, const Operand& b, float alpha, float beta, T* c, int64_t leading) {
  const std::vector<float> rows = a.widen();
  const std::vector<float> columns = b.widen();
  for (int64_t column = 0; column < b.count; ++column) {
    for (int64_t row = 0; row < a.count; ++row) {
      const float* x = &rows[row * a.depth];
      const float* y = &columns[column * a.depth];
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t k = 0; k < a.depth; ++k) sum += x[k] * y[k];
      T& result = c[column * leading + row];
      // With no beta, C may hold anything.
      store(alpha * sum + (beta == 0 ? 0 : beta * sfi::to_float(result)), result);
    }
  }
}

std::optional<sfi::DType> to_dtype(cudaDataType type) {
  if (type == CUDA_R_16BF) return sfi::DType::bf16;
  if (type == CUDA_R_16F) return sfi::DType::f16;
  if (type == CUDA_R_32F) return sfi::DType::f32;
  return std::nullopt;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "an invalid value";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream, false};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  Gpu::current().check_range(workspace, bytes);
  handle->has_workspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  Gpu& gpu = Gpu::current();
  const std::optional<sfi::DType> type = to_dtype(a_type);
  const bool is_narrow = c_type == CUDA_R_16BF && a_type == CUDA_R_16BF;
  if (!type || b_type != a_type || (c_type != CUDA_R_32F && !is_narrow) ||
      compute != CUBLAS_COMPUTE_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const Operand left{a, *type, m, k, lda, op_a != CUBLAS_OP_N};
  const Operand right{b, *type, n, k, ldb, op_b == CUBLAS_OP_N};
  if (m < 0 || n < 0 || k < 0 || !left.fits() || !right.fits() || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  if (m == 0 || n == 0) return CUBLAS_STATUS_SUCCESS;
  require(handle->has_workspace || !gpu.is_capturing(), "cuBLAS would allocate inside a graph");
  gpu.check_range(a, left.bytes());
  gpu.check_range(b, right.bytes());
  gpu.check_range(c, (int64_t{n - 1} * ldc + m) * (is_narrow ? sizeof(sfi::Bf16) : sizeof(float)));
  if (sfi::emulator::only_lists_launches()) return CUBLAS_STATUS_SUCCESS;
  const float scale =
      *static_cast<const float*>(alpha) * (sfi::emulator::suffers("wrong-product") ? 1.1F : 1);
  gpu.enqueue(handle->stream, [=, &gpu, kept = *static_cast<const float*>(beta)] {
    gpu.open_memory();
    if (is_narrow) {
      multiply(left, right, scale, kept, static_cast<sfi::Bf16*>(c), ldc);
    } else {
      multiply(left, right, scale, kept, static_cast<float*>(c), ldc);
    }
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
