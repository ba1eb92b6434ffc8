// Partial results of attention, and their sum by a warp.
#pragma once

#include "kernels/cuda/block.cuh"

namespace sfi::cuda {

// One head's output and log-sum-exp.
struct HeadPartial {
  float* output = nullptr;
  float* lse = nullptr;

  // In rows of partial_size.
  __device__ static HeadPartial of(const HeadShape& heads, float* partials, int64_t row,
                                   int64_t head) {
    float* first = partials + row * partial_size(heads);
    return {first + head * heads.head_dim, first + heads.query_size() + head};
  }
  // Between two kernels, the log-sum-exp follows the output.
  __device__ static HeadPartial packed(float* result, int head_dim) {
    return {result, result + head_dim};
  }
  static constexpr int packed_size(int head_dim) { return head_dim + 4; }

  // Every lane must have read the old value first.
  __device__ void set_lse(float value) const {
    __syncwarp();
    if (lane_index() == 0) *lse = value;
  }
};

// A sum of partial results for one head, of which each lane holds some channels.
template <int kDim>
struct Merged {
  static constexpr int kCount = kDim / kWarpSize;

  struct alignas(kCount == 2 ? 8 : 16) Channels {
    float values[kCount];
  };

  float highest = kLowest;
  float weight = 0;
  Channels sums{};

  __device__ static Channels own_of(const float* output) {
    return reinterpret_cast<const Channels*>(output)[lane_index()];
  }

  __device__ static Channels own_of(const Bf16* output) {
    Channels own;
    SFI_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(output + lane_index() * kCount + i);
      own.values[i] = low_bf16(pair);
      own.values[i + 1] = high_bf16(pair);
    }
    return own;
  }

  __device__ void add(const Channels& output, float lse) {
    const float higher = fmaxf(highest, lse);
    const float kept = quick_exp(highest - higher);
    const float share = quick_exp(lse - higher);
    highest = higher;
    weight = weight * kept + share;
    SFI_UNROLL
    for (int i = 0; i < kCount; ++i)
      sums.values[i] = sums.values[i] * kept + output.values[i] * share;
  }

  __device__ void add(const HeadPartial& partial) { add(own_of(partial.output), *partial.lse); }

  // Packed results. Several are loaded before any is added, since each load takes longer than all
  // the arithmetic.
  __device__ void add_results(const float* results, int count) {
    constexpr int kAtOnce = 8;
    SFI_NO_UNROLL
    for (int first = 0; first < count; first += kAtOnce) {
      Channels outputs[kAtOnce];
      float lse[kAtOnce];
      SFI_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float* result =
            results + Min()(first + i, count - 1) * HeadPartial::packed_size(kDim);
        outputs[i] = own_of(result);
        lse[i] = result[kDim];
      }
      SFI_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        add(outputs[i], first + i < count ? lse[i] : kMinusInfinity);
    }
  }

  __device__ void write(const HeadPartial& into) {
    const float factor = weight == 0 ? 0 : 1 / weight;
    SFI_UNROLL
    for (float& value : sums.values) value *= factor;
    reinterpret_cast<Channels*>(into.output)[lane_index()] = sums;
    into.set_lse(highest + logf(weight));
  }
};

}  // namespace sfi::cuda
