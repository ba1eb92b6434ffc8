// What the experts' two files share. A choice is one of a row's experts, and is numbered
// row * num_chosen + its rank in that row.
#pragma once

#include <type_traits>

#include "kernels/cuda/warp_dots.cuh"

namespace sfi::cuda {

// A product of every choice's input with its expert's matrix.
struct ExpertProduct {
  Elements matrices;  // [expert][num_outputs][size]
  Elements ups;       // the same, or no data. With them, `matrices` make the gates
  int num_outputs, size;
  const void* inputs;  // [choices / choices_per_input][size]
  int choices_per_input;
  void* outputs;               // [choices][num_outputs]
  Elements biases, up_biases;  // [expert][num_outputs], or no data
  Gating gating;

  template <typename T>
  __device__ const T* row(bool of_ups, int64_t expert, int output) const {
    const int shift = of_ups ? ups.scale_shift : matrices.scale_shift;
    return static_cast<const T*>(of_ups ? ups.data : matrices.data) +
           expert * (matrix_bytes(matrices.type, num_outputs, size, shift) / int64_t{sizeof(T)}) +
           stored_count<T>(int64_t{output} * size);
  }
  template <typename T>
  __device__ auto scales(bool of_ups, int64_t expert) const {
    if constexpr (kIsFp4<T>) {
      return Fp4Scales::of(row<T>(of_ups, expert, 0), num_outputs, size);
    } else {
      return Scales::of(matrices.type, row<T>(of_ups, expert, 0), num_outputs, size,
                        of_ups ? ups.scale_shift : matrices.scale_shift);
    }
  }
  // What is left to apply to a row's sum. FP8 and MXFP4 are scaled element by element.
  template <typename T>
  __device__ float scale(bool of_ups, int64_t expert, int output) const {
    return std::is_same_v<T, Int8> ? scales<T>(of_ups, expert).at(output, 0) : 1;
  }
  // The output, from its scaled sum with `matrices`, and if there are `ups`, with those.
  __device__ float finish(int64_t expert, int output, float sum) const {
    return biases.data == nullptr ? sum : sum + biases[expert * num_outputs + output];
  }
  __device__ float finish(int64_t expert, int output, float sum, float up) const {
    const float gate = gating.gate(finish(expert, output, sum));
    if (up_biases.data != nullptr) up += up_biases[expert * num_outputs + output];
    return gate / (1 + expf(-gating.gain * gate)) * gating.up(up);
  }
};

// The choices, by expert.
struct ExpertGroups {
  int num_experts, num_rows;
  int32_t* counts;   // [expert]
  int32_t* members;  // [expert][num_rows], of which the first `counts` are set
};

// `experts` has each choice's.
void group_choices(const Context& context, const int32_t* experts, int num_choices,
                   const ExpertGroups& groups);

// On tensor cores. The matrices are not f32, and both their sizes are multiples of kWideElements.
// The inputs have their `operand_type`, and so have gated outputs; other outputs are f32.
void multiply_groups(const Context& context, const ExpertProduct& product,
                     const ExpertGroups& groups);

}  // namespace sfi::cuda
