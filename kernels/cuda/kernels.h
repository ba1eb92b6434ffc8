// The host entry points of the .cu files. The launchers only queue work, and do not wait for it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device_array.h"

namespace sfi::cuda {

class Blas;
class LibraryAttention;

struct Context {
  cudaStream_t stream;
  int num_multiprocessors;
  bool can_start_early;  // see launch_early
  bool is_hopper;
  DeviceArray<std::byte>& scratch;  // any operation may overwrite it
  Blas& blas;
  LibraryAttention* library;  // may be null; `attend` hands it the groups that it supports

  template <typename T>
  T* scratch_for(int64_t count) const {
    return scratch.resize(count * static_cast<int64_t>(sizeof(T))).template as<T>().address();
  }
};

#define SFI_OPERATION(name, Args) void name(const Context& context, const Args& args);
#include "kernels/operations.inc"
// Writes the rows, normalised if `norm` is given, as a dense matrix of `type`.
void convert_rows(const Context& context, Rows input, int64_t size, const Norm* norm, DType type,
                  void* output);
// The type in which tensor cores multiply a matrix that is stored as `type`.
constexpr DType operand_type(DType type) { return has_scales(type) ? DType::bf16 : type; }
// Where a product goes: rows = scale * product, or with `adds`, rows += scale * product.
struct ProductOutput {
  void* data;
  DType type;  // f32, or bf16 if it does not add
  int64_t count, stride;
  bool adds = false;
  float scale = 1;

  ProductOutput from_column(int64_t column) const {
    ProductOutput rest = *this;
    rest.data = static_cast<std::byte*>(data) + column * size_of(type);
    return rest;
  }
};
bool suits_few_rows(std::span<const Projection> projections, int64_t num_rows);
struct FewRowsOptions {
  bool gates = false;  // otherwise the results lie side by side
  // It then fetches less ahead, which would slow attention's small kernels by more than it gains.
  bool follows_attention = false;
};
// Multiplies a few rows by the projections and adds the biases. `input` is a dense matrix of the
// projections' operand type.
void multiply_few_rows(const Context& context, std::span<const Projection> projections,
                       const FewRowsOptions& options, const void* input,
                       const ProductOutput& output);
// Dequantises some rows of an int8 or FP8 matrix to bf16.
void widen_scaled(const Context& context, const Weight& matrix, int64_t first_row, int64_t num_rows,
                  Bf16* output);
void add_bias(const Context& context, const Weight& bias, float scale, Rows output);
// output = silu(output) * ups, over `size` columns.
void gate(const Context& context, Rows ups, int64_t size, Rows output);
// Like `gate`, from rows of [gates, ups] into a dense bf16 matrix. `size` is a multiple of 8.
void gate_bf16(const Context& context, const Bf16* gates_and_ups, int64_t num_rows, int64_t size,
               Bf16* output);
// The top-k that ends `score_candidates`. It reads the scores from the first line of each list.
void find_best_candidates(const Context& context, const SelectorArgs& args,
                          DeviceSpan<RankedCandidate> best);

// Whether this GPU's kernels were compiled for programmatic dependent launch (see launch_early).
bool kernels_can_start_early();
// For measuring the GPU's speed and trying out library kernels. The noise has unit variance.
void read_all(const Context& context, DeviceBytes bytes);
void fill_with_noise(const Context& context, DeviceSpan<Bf16> values);

}  // namespace sfi::cuda
