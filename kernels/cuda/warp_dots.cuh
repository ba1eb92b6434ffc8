// A warp's products of a few rows of input with a few rows of weights, which it reads once.
#pragma once

#include <type_traits>

#include "kernels/cuda/block.cuh"

namespace sfi::cuda {

// Elements in a wide load: 16 bytes of bf16 or f16.
inline constexpr int kWideElements = 8;
// Rows of weights that a warp reads in step, to keep that many loads in flight.
inline constexpr int kWarpLines = 4;

using Wide = float[kWideElements];

__device__ inline float widened(float value) { return value; }
__device__ inline float widened(Bf16 value) { return low_bf16(value.bits); }
__device__ inline float widened(F16 value) { return f16_to_float(value.bits); }
__device__ inline float widened(Int8 value) { return value.steps; }
__device__ inline float widened(Fp8 value) { return small_fp8(value.bits, 0) * kFp8InF32; }

__device__ inline void load_wide(const float* from, Wide& to) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  const Wide values = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  SFI_UNROLL
  for (int i = 0; i < kWideElements; ++i) to[i] = values[i];
}

template <typename Half>
__device__ void load_wide(const Half* from, Wide& to) {
  const uint4 loaded = *reinterpret_cast<const uint4*>(from);
  const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  SFI_UNROLL
  for (int i = 0; i < kWideElements; ++i) {
    to[i] = widened(Half{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
  }
}

// Each byte, offset by 128, becomes the low bits of 2^23. A conversion instruction is too slow to
// keep up with memory.
__device__ inline void load_wide(const Int8* from, Wide& to) {
  const uint2 loaded = *reinterpret_cast<const uint2*>(from);
  const uint32_t words[] = {loaded.x ^ 0x80808080U, loaded.y ^ 0x80808080U};
  SFI_UNROLL
  for (int i = 0; i < kWideElements; ++i) {
    to[i] = __uint_as_float(0x4B000000U | (words[i / 4] >> (i % 4 * 8) & 0xFFU)) - (0x1p23F + 128);
  }
}

__device__ inline void load_wide(const Fp8* from, Wide& to, float scale = 1) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  SFI_UNROLL
  for (int i = 0; i < kWideElements; ++i)
    to[i] = small_fp8(i < 4 ? words.x : words.y, i % 4) * (scale * kFp8InF32);
}

__device__ inline void load_wide(const Int8* from, Wide& to, float scale) {
  load_wide(from, to);
  SFI_UNROLL
  for (float& value : to) value *= scale;
}

// A code's bits, in the places of a float's, give a value that is 2^126 times too small.
__device__ inline void load_wide(const Fp4Pair* from, Wide& to, float scale) {
  const uint32_t word = *reinterpret_cast<const uint32_t*>(from);
  SFI_UNROLL
  for (int i = 0; i < kWideElements; ++i) {
    const auto top = static_cast<int32_t>(word << (28 - 4 * i));
    to[i] = __uint_as_float(static_cast<uint32_t>(top >> 6) & 0x81C00000U) * 0x1p126F * scale;
  }
}

template <typename T>
inline constexpr bool kIsFp4 = std::is_same_v<T, Fp4Pair>;

// How many of T hold `count` elements.
template <typename T, typename Count>
__device__ Count stored_count(Count count) {
  return kIsFp4<T> ? count >> 1 : count;
}

// As bf16.
template <typename T>
__device__ uint4 load_scaled(const T* from, float scale) {
  Wide x;
  load_wide(from, x, scale);
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]),
          pack_bf16(x[6], x[7])};
}

template <typename T, int kInputs, typename ScaleAt>
__device__ void add_wide(const float* const (&inputs)[kInputs], const T* const (&lines)[kWarpLines],
                         int at, float (&sums)[kInputs][kWarpLines], ScaleAt scale_at) {
  Wide weights[kWarpLines];
  SFI_UNROLL
  for (int line = 0; line < kWarpLines; ++line) {
    if constexpr (std::is_same_v<T, Fp8> || kIsFp4<T>) {
      load_wide(lines[line] + stored_count<T>(at), weights[line], scale_at(line, at));
    } else {
      load_wide(lines[line] + at, weights[line]);
    }
  }
  SFI_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    Wide input;
    load_wide(inputs[i] + at, input);
    SFI_UNROLL
    for (int line = 0; line < kWarpLines; ++line) {
      SFI_UNROLL
      for (int j = 0; j < kWideElements; ++j) sums[i][line] += input[j] * weights[line][j];
    }
  }
}

// sums[i][line] += inputs[i] . lines[line], in every lane of the warp. FP8 and MXFP4 are scaled
// here, by `scale_at(line, column)`.
template <typename T, int kInputs, typename ScaleAt>
__device__ void warp_dots(const float* const (&inputs)[kInputs],
                          const T* const (&lines)[kWarpLines], int size,
                          float (&sums)[kInputs][kWarpLines], ScaleAt scale_at) {
  const bool is_aligned = size % kWideElements == 0;
  if (is_aligned) {
    for (int at = lane_index() * kWideElements; at < size; at += kWarpSize * kWideElements) {
      add_wide(inputs, lines, at, sums, scale_at);
    }
  }
  SFI_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    SFI_UNROLL
    for (int line = 0; line < kWarpLines; ++line) {
      if constexpr (!kIsFp4<T>) {
        SFI_NO_UNROLL
        for (int at = lane_index(); !is_aligned && at < size; at += kWarpSize) {
          sums[i][line] += inputs[i][at] * widened(lines[line][at]) *
                           (std::is_same_v<T, Fp8> ? scale_at(line, at) : 1);
        }
      }
      sums[i][line] = warp_reduce(sums[i][line], Add());
    }
  }
}

}  // namespace sfi::cuda
