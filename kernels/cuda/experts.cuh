// What the experts' two files share. A choice is one of a row's experts, and is numbered
// row * num_chosen + its rank in that row.
#pragma once

#include <type_traits>

#include "kernels/cuda/warp_dots.cuh"

namespace sfi::cuda {

// A product of every choice's input with its expert's matrix.
struct ExpertProduct {
  Elements matrices;  // [expert][num_outputs][size]
  Elements ups;       // the same, or no data. With them, output = silu(matrices' product) * ups'
  int num_outputs, size;
  const void* inputs;  // [choices / choices_per_input][size]
  int choices_per_input;
  void* outputs;  // [choices][num_outputs]

  template <typename T>
  __device__ const T* row(bool of_ups, int64_t expert, int output) const {
    const int shift = of_ups ? ups.scale_shift : matrices.scale_shift;
    return static_cast<const T*>(of_ups ? ups.data : matrices.data) +
           expert * (matrix_bytes(matrices.type, num_outputs, size, shift) / int64_t{sizeof(T)}) +
           int64_t{output} * size;
  }
  template <typename T>
  __device__ Scales scales(bool of_ups, int64_t expert) const {
    return Scales::of(matrices.type, row<T>(of_ups, expert, 0), num_outputs, size,
                      of_ups ? ups.scale_shift : matrices.scale_shift);
  }
  // What is left to apply to a row's sum. FP8 is scaled element by element.
  template <typename T>
  __device__ float scale(bool of_ups, int64_t expert, int output) const {
    return std::is_same_v<T, Int8> ? scales<T>(of_ups, expert).at(output, 0) : 1;
  }
};

// The choices, by expert.
struct ExpertGroups {
  int num_experts, num_rows;
  int32_t* counts;   // [expert]
  int32_t* members;  // [expert][num_rows], of which the first `counts` are set
};

__device__ inline float gated(float gate, float up) { return silu(gate) * up; }

// `experts` has each choice's.
void group_choices(const Context& context, const int32_t* experts, int num_choices,
                   const ExpertGroups& groups);

// On tensor cores. The matrices are not f32, and both their sizes are multiples of kWideElements.
// The inputs have their `operand_type`, and so have gated outputs; other outputs are f32.
void multiply_groups(const Context& context, const ExpertProduct& product,
                     const ExpertGroups& groups);

}  // namespace sfi::cuda
