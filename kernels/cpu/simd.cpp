// Compiles the simd_*-inl.h loops once for each instruction set, through Highway.
#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86
// The targets after AVX3, which have the lower bits, add nothing that these loops use.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | (HWY_AVX3 - 1))
#else
// The loops keep vectors in arrays, which needs a size known at compile time.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

#include <algorithm>
#include <array>
#include <boost/mp11/algorithm.hpp>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/stored_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>  // must come before highway.h

#include <hwy/highway.h>

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#include <hwy/contrib/math/math-inl.h>

// Each uses those before it, and none has an include guard.
// clang-format off
#include "kernels/cpu/simd_math-inl.h"
#include "kernels/cpu/simd_fp8-inl.h"
#include "kernels/cpu/simd_fp4-inl.h"
#include "kernels/cpu/simd_matrix-inl.h"
#include "kernels/cpu/simd_delta-inl.h"
#include "kernels/cpu/simd_attention-inl.h"
#include "kernels/cpu/simd_tile-inl.h"
#include "kernels/cpu/simd_grouped-inl.h"
#include "kernels/cpu/simd_int8-inl.h"
#include "kernels/cpu/simd_selector-inl.h"
#include "kernels/cpu/simd_recall-inl.h"
// clang-format on
#endif

namespace sfi::cpu::HWY_NAMESPACE {

std::optional<VectorKernels> vector_kernels() {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  return std::nullopt;
#else
  VectorKernels kernels{
      .name = kLanes == 16 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
      .f32 = {kLanes, kBlockVectors * kLanes, 1, pack_input, dot, dot_block, to_words,
              multiply_block, burn},
      .fp8_to_words = fp8_to_words,
      .fp4_to_words = fp4_to_words,
      .gate = gate,
      .apply_gates = apply_gates,
      .run_delta = run_delta,
      .round_to_pairs = round_to_pairs,
      .pair_rows = pair_rows,
      .softmax_line = softmax_line,
      .split_runs = split_runs,
      .decode_bf16 = {pack_input, dot, mix, unmix, squared_norms},
      .decode_int8 = {pack_for_int8, dot_int8, mix_int8, unmix_int8, int8_squared_norms},
      .softmax_tile = softmax_tile,
      .add_to_rows = add_to_rows,
      .transpose = transpose,
      .widen_values = widen_values,
      .pair_values = pair_values,
      .int8_to_floats = int8_to_floats,
      .int8_to_pairs = int8_to_pairs,
      .position_prior = position_prior,
      .weigh = weigh,
      .add_lines = add_lines,
      .fuse = fuse_line,
      .suppress = suppress,
      .push_apart = push_apart,
      .find_at_least = find_at_least,
      .sketch_half = sketch_half,
      .scan_sketch = scan_sketch,
      .fold_highest = fold_highest,
      .find_threshold = find_threshold,
      .expand_row = expand_row,
      .read = read,
  };
#if HWY_TARGET == HWY_AVX2
  kernels.decode_in_four_lanes = {pack_grouped<4>, dot_grouped<4>, mix, unmix, squared_norms, 2};
  kernels.decode_in_two_lanes = {pack_grouped<2>, dot_grouped<2>, mix, unmix, squared_norms, 4};
#endif
  return kernels;
#endif
}

}  // namespace sfi::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace sfi::cpu {

HWY_EXPORT(vector_kernels);

std::vector<VectorKernels> supported_vector_kernels() {
  std::vector<VectorKernels> all;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::ChosenTarget chosen;  // our own, so that threads do not race on Highway's
    chosen.Update(target);
    const size_t index = std::size(HWY_DISPATCH_TABLE(vector_kernels)) == 1 ? 0 : chosen.GetIndex();
    if (const auto kernels = HWY_DISPATCH_TABLE(vector_kernels)[index]()) all.push_back(*kernels);
  }
  return all;
}

}  // namespace sfi::cpu
#endif
