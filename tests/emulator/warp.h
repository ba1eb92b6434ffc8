// The instructions that a whole warp runs together.
#pragma once

#include <cstdint>

#include "common/numbers.h"

namespace sfi::emulator {

uint64_t shuffle_xor(uint64_t value, int distance);
unsigned ballot(bool vote);
void load_matrices(uint32_t* fragments, const void* row, bool transposed);
void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, DType type);

// A warp's part of a wgmma: c += a * b, in the fragments of several mma.
struct SlabProduct {
  float* c;
  const uint32_t* a;
  int width, depth;
  const Bf16* slabs;  // [channels / 64][num_tokens][64]
  int num_tokens;
  bool is_over_tokens;
};
void multiply_slabs(SlabProduct product);

}  // namespace sfi::emulator
