// Widens int8 and FP8 weights to bf16, for products with so many rows that cuBLAS takes them.
#include "kernels/cuda/warp_dots.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWidenThreads = 128;

struct WidenLaunch {
  const void* matrix;
  Scales scales;
  int64_t first_row;
  int size;
  Bf16* output;
};

// A block for each row.
template <typename T>
__global__ void widen_kernel(WidenLaunch p) {
  const int64_t row = p.first_row + blockIdx.x;
  const T* from = static_cast<const T*>(p.matrix) + row * p.size;
  Bf16* to = p.output + int64_t{blockIdx.x} * p.size;
  if (p.size % kWideElements == 0) {
    for (int at = thread_index() * kWideElements; at < p.size; at += kWidenThreads * kWideElements)
      *reinterpret_cast<uint4*>(to + at) = load_scaled(from + at, p.scales.at(row, at));
    return;
  }
  for (int at = thread_index(); at < p.size; at += kWidenThreads)
    to[at].bits = static_cast<uint16_t>(pack_bf16(widened(from[at]) * p.scales.at(row, at), 0));
}

}  // namespace

void widen_scaled(const Context& context, const Weight& matrix, int64_t first_row, int64_t num_rows,
                  Bf16* output) {
  launch(context, matrix.type == DType::fp8 ? widen_kernel<Fp8> : widen_kernel<Int8>, {num_rows},
         kWidenThreads, 0,
         {matrix.data.get(), matrix.scales(), first_row, static_cast<int>(matrix.columns), output});
}

}  // namespace sfi::cuda
