// Widens int8 weights to bf16, for products with so many rows that cuBLAS takes them.
#include "kernels/cuda/warp_dots.cuh"

namespace sfi::cuda {
namespace {

constexpr int kInt8Threads = 128;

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

void widen_int8(const Context& context, const Weight& matrix, int64_t first_row, int64_t num_rows,
                Bf16* output) {
  launch(context, widen_kernel, {num_rows}, kInt8Threads, 0,
         {static_cast<const Int8*>(matrix.data.get()) + first_row * matrix.columns,
          matrix.scales() + first_row, static_cast<int>(matrix.columns), output});
}

}  // namespace sfi::cuda
