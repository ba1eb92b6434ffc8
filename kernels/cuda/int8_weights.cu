// Products with int8 matrices. A few rows read the bytes as they are; for more, cuBLAS takes a
// widened copy.
#include "kernels/cuda/warp_dots.cuh"

namespace sfi::cuda {
namespace {

constexpr int kInt8Warps = 4;
constexpr int kInt8Threads = kInt8Warps * kWarpSize;
constexpr int kInt8Inputs = 4;  // for a warp, if there are several

struct Int8ProductLaunch {
  const Int8* matrix;
  const float* scales;
  int num_outputs, size;
  const float* inputs;  // [row][size]
  Rows output;
  bool adds;
  float scale;
};

// Blocks that follow each other take other rows of input against the same weights, which are then
// in the L2 cache. Past the last row or output, a warp repeats it and writes nothing.
template <int kInputs>
__global__ void __launch_bounds__(kInt8Threads, 4) int8_product_kernel(Int8ProductLaunch p) {
  const auto num_rows = static_cast<int>(p.output.count);
  const int num_parts = (num_rows + kInputs - 1) / kInputs;
  const int block = static_cast<int>(blockIdx.x);
  const int first_row = block % num_parts * kInputs;
  const int first = (block / num_parts * kInt8Warps + warp_index()) * kWarpLines;
  if (first >= p.num_outputs) return;
  const float* inputs[kInputs];
  const Int8* lines[kWarpLines];
  SFI_UNROLL
  for (int i = 0; i < kInputs; ++i)
    inputs[i] = p.inputs + int64_t{p.size} * std::min(first_row + i, num_rows - 1);
  SFI_UNROLL
  for (int line = 0; line < kWarpLines; ++line)
    lines[line] = p.matrix + int64_t{p.size} * std::min(first + line, p.num_outputs - 1);
  float sums[kInputs][kWarpLines] = {};
  warp_dots(inputs, lines, p.size, sums);
  SFI_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    SFI_UNROLL
    for (int line = 0; line < kWarpLines; ++line) {
      if (lane_index() != 0 || first_row + i >= num_rows || first + line >= p.num_outputs) continue;
      float& value = row_of(p.output, first_row + i)[first + line];
      value = (p.adds ? value : 0) + sums[i][line] * (p.scales[first + line] * p.scale);
    }
  }
}

struct WidenLaunch {
  const Int8* rows;
  const float* scales;
  int size;
  Bf16* output;
};

// A block for each row.
__global__ void widen_kernel(WidenLaunch p) {
  const Int8* from = p.rows + int64_t{blockIdx.x} * p.size;
  Bf16* to = p.output + int64_t{blockIdx.x} * p.size;
  const float scale = p.scales[blockIdx.x];
  if (p.size % kWideElements == 0) {
    for (int at = thread_index() * kWideElements; at < p.size; at += kInt8Threads * kWideElements)
      *reinterpret_cast<uint4*>(to + at) = load_scaled(from + at, scale);
    return;
  }
  for (int at = thread_index(); at < p.size; at += kInt8Threads)
    to[at].bits = static_cast<uint16_t>(pack_bf16(widened(from[at]) * scale, 0));
}

}  // namespace

void multiply_int8(const Context& context, const Weight& matrix, const float* inputs,
                   const ProductOutput& output) {
  const bool is_one = output.rows.count == 1;
  const int64_t num_parts = is_one ? 1 : ceil_div(output.rows.count, kInt8Inputs);
  launch(
      context, is_one ? int8_product_kernel<1> : int8_product_kernel<kInt8Inputs>,
      {num_parts * ceil_div(matrix.rows, int64_t{kInt8Warps} * kWarpLines)}, kInt8Threads, 0,
      {static_cast<const Int8*>(matrix.data.get()), matrix.scales(), static_cast<int>(matrix.rows),
       static_cast<int>(matrix.columns), inputs, output.rows, output.adds, output.scale});
}

void widen_int8(const Context& context, const Weight& matrix, int64_t first_row, int64_t num_rows,
                Bf16* output) {
  launch(context, widen_kernel, {num_rows}, kInt8Threads, 0,
         {static_cast<const Int8*>(matrix.data.get()) + first_row * matrix.columns,
          matrix.scales() + first_row, static_cast<int>(matrix.columns), output});
}

}  // namespace sfi::cuda
