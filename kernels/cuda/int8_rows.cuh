// Writing and reading the rows of kernels/int8_rows.h.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/int8_rows.h"

namespace sfi::cuda {

// One head across a warp: a lane's element j is channel_of(j).
template <int kCount>
using WarpRow = float[kCount];

__device__ inline int channel_of(int j) { return j * kWarpSize + lane_index(); }

template <int kCount>
__device__ float sum_of_squares(const WarpRow<kCount>& x) {
  float squares = 0;
  SFI_UNROLL
  for (const float value : x) squares += value * value;
  return warp_reduce(squares, Add());
}

// Brings a query or a key into the basis in which keys are stored.
template <int kCount>
__device__ void mix_channels(WarpRow<kCount>& x, const float* factors, bool is_key) {
  SFI_UNROLL
  for (int j = 0; j < kCount; ++j) {
    const float factor = factors[channel_of(j % (kCount / 2))];
    x[j] *= is_key ? 1 / factor : factor;
    SFI_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, x[j], distance);
      x[j] = (lane_index() & distance) == 0 ? x[j] + other : other - x[j];
    }
  }
  SFI_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if ((j & distance) != 0) continue;
      const float sum = x[j] + x[j | distance];
      x[j | distance] = x[j] - x[j | distance];
      x[j] = sum;
    }
  }
  SFI_UNROLL
  for (float& value : x) value *= 1 / sqrtf(kCount * kWarpSize);
}

template <int kCount>
__device__ void store_int8(const WarpRow<kCount>& x, float squared_norm, Bf16* row) {
  unsigned largest = 0;  // magnitudes are ordered as their bits are, with NaN above all
  SFI_UNROLL
  for (const float value : x) largest = Max()(largest, __float_as_uint(value) & 0x7FFFFFFFU);
  largest = warp_reduce(largest, Max());
  const Int8Tail tail{int8_scale(__float_as_uint(__uint_as_float(largest) / kInt8Largest)),
                      {static_cast<uint16_t>(pack_bf16(squared_norm, 0))}};
  const float divisor = tail.scale.bits == 0 ? 1 : low_bf16(tail.scale.bits);
  auto* bytes = reinterpret_cast<int8_t*>(row);
  SFI_UNROLL
  for (int j = 0; j < kCount; ++j) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    bytes[channel_of(j)] = static_cast<int8_t>(__float_as_uint(x[j] / divisor + kRounder));
  }
  if (lane_index() == 0) *reinterpret_cast<Int8Tail*>(bytes + kCount * kWarpSize) = tail;
}

template <KvType kType, int kDim>
__device__ float stored_element(const Bf16* row, int channel) {
  if constexpr (kType == KvType::bf16) return low_bf16(row[channel].bits);
  return static_cast<float>(reinterpret_cast<const int8_t*>(row)[channel]) *
         low_bf16(reinterpret_cast<const Int8Tail*>(row + kDim / 2)->scale.bits);
}

// Two of the four bytes in `word`, times `scale`, as bf16. Conversions from integers are slow, so a
// byte plus 128 goes into the mantissa of 2^15. Both products are exact.
template <int kFirst>
__device__ uint32_t widen_pair(uint32_t word, float scale) {
  const uint32_t raised = word ^ 0x80808080U;
  const float offset = -(0x1p15F + 128) * scale;
  const auto widen = [&](unsigned byte) {
    return __uint_as_float(__byte_perm(raised, 0x47000000U, 0x7404U | byte << 4)) * scale + offset;
  };
  return pack_bf16(widen(kFirst), widen(kFirst + 1));
}

}  // namespace sfi::cuda
