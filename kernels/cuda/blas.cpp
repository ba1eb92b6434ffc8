#include "kernels/cuda/blas.h"

namespace sfi::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 * kMiB;  // what NVIDIA advises for Hopper
constexpr int64_t kMaxInt8Rows = 16;            // with more, arithmetic costs more than widening
constexpr int64_t kWidenedElements = 8 * kMiB;  // at a time: they stay in the L2 cache

void check_blas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) check(cudaErrorMemoryAllocation, doing);
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(
      fmt::format("cuBLAS failed to {}: {}", doing, cublasGetStatusString(status)));
}

cudaDataType to_cuda(DType type) {
  if (type == DType::f32) return CUDA_R_32F;
  return type == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

Blas::Blas(Device& device, cudaStream_t stream) : workspace_(device), widened_(device) {
  cublasHandle_t handle = nullptr;
  check_blas(cublasCreate(&handle), "start");
  handle_.reset(handle);
  // With a workspace of ours, it allocates nothing inside a graph. Setting the stream resets the
  // workspace, so that comes first.
  check_blas(cublasSetStream(handle, stream), "take a stream");
  check_blas(
      cublasSetWorkspace(handle, workspace_.resize(kWorkspaceBytes).address(), kWorkspaceBytes),
      "take a workspace");
}

// cuBLAS is column-major, so it sees each of our matrices transposed: output' = matrix * input'.
void Blas::multiply(const Weight& matrix, const void* input, const ProductOutput& output) {
  const Rows& rows = output.rows;
  const float kept = output.adds ? 1 : 0;
  const auto depth = static_cast<int>(matrix.columns);
  const cudaDataType type = to_cuda(matrix.type);
  check_blas(cublasGemmEx(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, static_cast<int>(matrix.rows),
                          static_cast<int>(rows.count), depth, &output.scale, matrix.data.get(),
                          type, depth, input, type, depth, &kept, rows.data.address(), CUDA_R_32F,
                          static_cast<int>(rows.stride), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             "multiply matrices");
}

void Blas::multiply_widened(const Context& context, const Weight& matrix, const void* input,
                            const ProductOutput& output) {
  const int64_t step = std::max<int64_t>(kWidenedElements / matrix.columns / 64, 1) * 64;
  Bf16* widened = widened_.resize(std::min(step, matrix.rows) * matrix.columns).address();
  for (int64_t first = 0; first < matrix.rows; first += step) {
    const int64_t count = std::min(step, matrix.rows - first);
    widen_int8(context, matrix, first, count, widened);
    ProductOutput part = output;
    part.rows.data = part.rows.data.subspan(first);
    multiply({DType::bf16, count, matrix.columns, {matrix.data, widened}}, input, part);
  }
}

void Blas::linear(const Context& context, const LinearArgs& args) {
  const Weight& first = args.projections[0].matrix;
  const int64_t count = args.input.count;
  const int64_t input_floats = round_up(count * first.columns, 64);
  const int64_t ups_floats = args.combine == Combine::gate ? count * first.rows : 0;
  auto* input = context.scratch_for<float>(input_floats + ups_floats);
  const Rows ups{{input + input_floats, ups_floats}, count, first.rows};

  std::optional<DType> converted;
  Rows output = args.output;
  for (const Projection& projection : args.projections) {
    const Weight& matrix = projection.matrix;
    const bool reads_bytes = matrix.type == DType::int8 && count <= kMaxInt8Rows;
    const DType type = reads_bytes ? DType::f32 : operand_type(matrix.type);
    if (converted != type)
      convert_rows(context, args.input, matrix.columns, args.norm, type, input);
    converted = type;
    const ProductOutput product{output, args.combine == Combine::add, args.scale};
    if (reads_bytes) {
      multiply_int8(context, matrix, input, product);
    } else if (matrix.type == DType::int8) {
      multiply_widened(context, matrix, input, product);
    } else {
      multiply(matrix, input, product);
    }
    if (projection.bias) add_bias(context, *projection.bias, args.scale, output);
    if (args.combine == Combine::gate) {
      output = ups;
    } else {
      output.data = output.data.subspan(matrix.rows);
    }
  }
  if (args.combine == Combine::gate) gate(context, ups, first.rows, args.output);
}

}  // namespace sfi::cuda
