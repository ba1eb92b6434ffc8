#include "kernels/cuda/blas.h"

#include <algorithm>

namespace sfi::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 * kMiB;  // what NVIDIA advises for Hopper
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

ProductOutput output_of(const Rows& rows, const LinearArgs& args) {
  return {rows.data.address(),          DType::f32, rows.count, rows.stride,
          args.combine == Combine::add, args.scale};
}

// The projections as one matrix, if they lie end to end.
std::optional<Weight> joined(std::span<const Projection> projections) {
  Weight whole = projections.front().matrix;
  for (const auto& [matrix, bias] : projections.subspan(1)) {
    const auto* end = static_cast<const std::byte*>(whole.data.get()) +
                      matrix_bytes(whole.type, whole.rows, whole.columns);
    if (matrix.type != whole.type || has_scales(matrix.type) || matrix.data.get() != end)
      return std::nullopt;
    whole.rows += matrix.rows;
  }
  return whole;
}

bool stays_in_bf16(const MlpArgs& args) {
  const auto is_plain_bf16 = [](const Projection& projection) {
    return operand_type(projection.matrix.type) == DType::bf16 && !projection.bias;
  };
  return std::ranges::all_of(args.gate_up, is_plain_bf16) && is_plain_bf16(args.down) &&
         args.down.matrix.columns % 8 == 0;
}

}  // namespace

Blas::Blas(Device& device, cudaStream_t stream) : workspace_(device), widened_(device) {
  cublasHandle_t handle = nullptr;
  check_blas(cublasCreate(&handle), "start");
  handle_.reset(handle);
  check_blas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
             "keep sums in f32");
  // With a workspace of ours, it allocates nothing inside a graph. Setting the stream resets the
  // workspace, so that comes first.
  check_blas(cublasSetStream(handle, stream), "take a stream");
  check_blas(
      cublasSetWorkspace(handle, workspace_.resize(kWorkspaceBytes).address(), kWorkspaceBytes),
      "take a workspace");
}

// cuBLAS is column-major, so it sees each of our matrices transposed: output' = matrix * input'.
void Blas::multiply_stored(const Weight& matrix, const void* input, const ProductOutput& output) {
  const float kept = output.adds ? 1 : 0;
  const auto depth = static_cast<int>(matrix.columns);
  const cudaDataType type = to_cuda(matrix.type);
  check_blas(cublasGemmEx(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, static_cast<int>(matrix.rows),
                          static_cast<int>(output.count), depth, &output.scale, matrix.data.get(),
                          type, depth, input, type, depth, &kept, output.data, to_cuda(output.type),
                          static_cast<int>(output.stride), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             "multiply matrices");
}

void Blas::multiply(const Context& context, const Weight& matrix, const void* input,
                    const ProductOutput& output) {
  if (!has_scales(matrix.type)) {
    multiply_stored(matrix, input, output);
    return;
  }
  const int64_t step = std::max<int64_t>(kWidenedElements / matrix.columns / 64, 1) * 64;
  Bf16* widened = widened_.resize(std::min(step, matrix.rows) * matrix.columns).address();
  for (int64_t first = 0; first < matrix.rows; first += step) {
    const int64_t count = std::min(step, matrix.rows - first);
    widen_scaled(context, matrix, first, count, widened);
    multiply_stored({DType::bf16, count, matrix.columns, {matrix.data, widened}}, input,
                    output.from_column(first));
  }
}

void Blas::linear(const Context& context, const LinearArgs& args) {
  if (!suits_few_rows(args.projections, args.input.count)) {
    multiply_each(context, args);
    return;
  }
  const Weight& first = args.projections[0].matrix;
  auto* input = context.scratch_for<Bf16>(args.input.count * first.columns);
  convert_rows(context, args.input, first.columns, args.norm, operand_type(first.type), input);
  multiply_few_rows(context, args.projections,
                    {.gates = args.combine == Combine::gate,
                     .follows_attention = args.combine != Combine::concatenate},
                    input, output_of(args.output, args));
}

void Blas::multiply_each(const Context& context, const LinearArgs& args) {
  const Weight& first = args.projections[0].matrix;
  const int64_t count = args.input.count;
  const bool gates = args.combine == Combine::gate;
  const int64_t input_floats = round_up(count * first.columns, 64);
  const int64_t ups_floats = gates ? count * first.rows : 0;
  auto* input = context.scratch_for<float>(input_floats + ups_floats);
  const Rows ups{{input + input_floats, ups_floats}, count, first.rows};

  const std::optional<Weight> whole = gates ? std::nullopt : joined(args.projections);
  std::optional<DType> converted;
  Rows output = args.output;
  for (const auto& [matrix, bias] : args.projections) {
    const DType type = operand_type(matrix.type);
    if (converted != type)
      convert_rows(context, args.input, matrix.columns, args.norm, type, input);
    converted = type;
    if (!whole || &matrix == &first)
      multiply(context, whole.value_or(matrix), input, output_of(output, args));
    if (bias) add_bias(context, *bias, args.scale, output);
    if (gates) {
      output = ups;
    } else {
      output.data = output.data.subspan(matrix.rows);
    }
  }
  if (gates) gate(context, ups, first.rows, args.output);
}

void Blas::mlp(const Context& context, const MlpArgs& args) {
  if (!stays_in_bf16(args)) {
    linear(context, args.first_half());
    linear(context, args.second_half());
    return;
  }
  const int64_t count = args.rows.count;
  const int64_t hidden_size = args.down.matrix.rows;
  const int64_t size = args.down.matrix.columns;
  const int64_t input_size = round_up(count * hidden_size, 128);
  auto* input = context.scratch_for<Bf16>(input_size + count * 2 * size);
  Bf16* inner = args.inner.data.as<Bf16>().address();
  convert_rows(context, args.rows, hidden_size, &args.norm, DType::bf16, input);
  if (suits_few_rows(args.gate_up, count)) {
    multiply_few_rows(context, args.gate_up, {.gates = true, .follows_attention = true}, input,
                      {inner, DType::bf16, count, size});
  } else {
    const ProductOutput both{input + input_size, DType::bf16, count, 2 * size};
    if (const std::optional<Weight> whole = joined(args.gate_up)) {
      multiply(context, *whole, input, both);
    } else {
      multiply(context, args.gate_up[0].matrix, input, both);
      multiply(context, args.gate_up[1].matrix, input, both.from_column(size));
    }
    gate_bf16(context, input + input_size, count, size, inner);
  }
  const ProductOutput output = output_of(args.rows, args.second_half());
  if (suits_few_rows({&args.down, 1}, count)) {
    multiply_few_rows(context, {&args.down, 1}, {}, inner, output);
  } else {
    multiply(context, args.down.matrix, inner, output);
  }
}

void linear(const Context& context, const LinearArgs& args) { context.blas.linear(context, args); }
void mlp(const Context& context, const MlpArgs& args) { context.blas.mlp(context, args); }

}  // namespace sfi::cuda
