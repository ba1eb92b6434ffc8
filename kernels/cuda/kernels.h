// What the .cu files offer the host code. Each function only queues work.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device_array.h"

namespace sfi::cuda {

struct Context {
  cudaStream_t stream;
  int num_multiprocessors;
  DeviceArray<std::byte>& scratch;  // any operation may overwrite it

  template <typename T>
  T* scratch_for(int64_t count) const {
    return scratch.resize(count * static_cast<int64_t>(sizeof(T))).template as<T>().address();
  }
};

void embed(const Context& context, const EmbedArgs& args);
// Writes the rows, normalised if `norm` is given, as a dense matrix of `type`.
void convert_rows(const Context& context, Rows input, int64_t size, const Norm* norm, DType type,
                  void* output);
// What tensor cores multiply a matrix of `type` in.
constexpr DType operand_type(DType type) { return type == DType::int8 ? DType::bf16 : type; }
// Where a product goes: rows = scale * product, or with `adds`, rows += scale * product.
struct ProductOutput {
  Rows rows;
  bool adds;
  float scale;
};
// For a few rows of `inputs`, which lie end to end.
void multiply_int8(const Context& context, const Weight& matrix, const float* inputs,
                   const ProductOutput& output);
// Writes some of the matrix's rows, scaled.
void widen_int8(const Context& context, const Weight& matrix, int64_t first_row, int64_t num_rows,
                Bf16* output);
void add_bias(const Context& context, const Weight& bias, float scale, Rows output);
// output = silu(output) * ups, over `size` columns.
void gate(const Context& context, Rows ups, int64_t size, Rows output);
void mix_experts(const Context& context, const ExpertArgs& args);
void rotary(const Context& context, const RotaryArgs& args);
// The head size is 64 or 128.
void rotate(const Context& context, const RotateArgs& args);
void copy_kv(const Context& context, const CopyKvArgs& args);
void sample(const Context& context, const SampleArgs& args);

// The head size is 64 or 128.
void attend(const Context& context, const AttentionArgs& args);
void merge(const Context& context, const HeadShape& heads, DeviceSpan<const float> from,
           DeviceSpan<float> into);

void sum_logits(const Context& context, const SelectorArgs& args, DeviceSpan<float> lse);
void weigh_candidates(const Context& context, const SelectorArgs& args,
                      DeviceSpan<const float> all_lse, DeviceSpan<SelectorSums> sums);
// Leaves each score in the first line of its list.
void score_candidates(const Context& context, const SelectorArgs& args,
                      DeviceSpan<const SelectorSums> all_sums);
void find_best_candidates(const Context& context, const SelectorArgs& args,
                          DeviceSpan<RankedCandidate> best);
void pick_candidates(const Context& context, const PickArgs& args);

// For measuring limits. `burn` returns the operations that it queued.
void read_all(const Context& context, DeviceBytes bytes);
double burn(const Context& context, int rounds);

}  // namespace sfi::cuda
