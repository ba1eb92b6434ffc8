// Launching, and what a block's threads do together. All of a block's threads make each call.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx.cuh"

namespace sfi::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
inline constexpr float kMinusInfinity = -INFINITY;
// Where a running maximum starts: finite, so that a stretch of minus infinities is harmless.
inline constexpr float kLowest = -1e30F;

struct Grid {
  int64_t x = 1, y = 1, z = 1;
};

template <typename Args>
void launch(const Context& context, void (*kernel)(Args), Grid grid, int64_t threads,
            size_t shared_bytes, const Args& args, bool is_early = false) {
  constexpr size_t kSharedBytesWithoutAsking = 48 * kKiB;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (shared_bytes > kSharedBytesWithoutAsking) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "give a kernel its shared memory");
  }
  const dim3 blocks(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y),
                    static_cast<unsigned>(grid.z));
  launch_kernel(kernel, blocks, static_cast<unsigned>(threads), shared_bytes, context.stream,
                is_early && context.can_start_early, args);
  check(cudaGetLastError(), "launch a kernel");
}

// From Hopper on, such a kernel may start while earlier ones still run, which hides the cost of its
// launch. Each of its threads must call `wait_for_earlier_kernels` before it ends, and before it
// touches any memory that a kernel writes. Weights and uploaded tables may be read at once.
template <typename Args>
void launch_early(const Context& context, void (*kernel)(Args), Grid grid, int64_t threads,
                  size_t shared_bytes, const Args& args) {
  launch(context, kernel, grid, threads, shared_bytes, args, true);
}

// Calls `visit` with the head size as a compile-time constant.
template <typename Visit>
void with_head_size(int head_dim, Visit visit) {
  if (head_dim == 64) return visit(std::integral_constant<int, 64>());
  if (head_dim == 128) return visit(std::integral_constant<int, 128>());
  expect(head_dim == 256, "a head size that has kernels");
  visit(std::integral_constant<int, 256>());
}

// For a kernel that is launched early and has nothing to do meanwhile.
__device__ inline void take_turn() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int block_size() { return static_cast<int>(blockDim.x); }
__device__ inline int lane_index() { return thread_index() % kWarpSize; }
__device__ inline int warp_index() { return thread_index() / kWarpSize; }
__device__ inline int64_t global_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

// An FP8 element's bits, in the places of a float's, give a value that is this many times too
// small.
inline constexpr float kFp8InF32 = 0x1p120F;

// That value, for byte number `index` of `word`.
__device__ inline float small_fp8(uint32_t word, int index) {
  const auto top = static_cast<int32_t>(word << (24 - 8 * index));
  return __uint_as_float(static_cast<uint32_t>(top >> 4) & 0x87F00000U);
}

// A weight as a kernel sees it. Its elements are not scaled.
struct Elements {
  const void* data = nullptr;
  DType type = DType::f32;
  int scale_shift = kScalePerRow;

  Elements() = default;
  explicit Elements(const Weight& weight)
      : data(weight.data.get()), type(weight.type), scale_shift(weight.scale_shift) {}
  explicit Elements(const std::optional<Weight>& weight)
      : Elements(weight ? Elements(*weight) : Elements()) {}

  __device__ float operator[](int64_t index) const {
    if (type == DType::f32) return static_cast<const float*>(data)[index];
    if (type == DType::int8) return static_cast<const Int8*>(data)[index].steps;
    if (type == DType::fp8)
      return small_fp8(static_cast<const Fp8*>(data)[index].bits, 0) * kFp8InF32;
    const uint16_t bits = static_cast<const uint16_t*>(data)[index];
    return type == DType::bf16 ? low_bf16(bits) : f16_to_float(bits);
  }
};

__device__ inline float* row_of(const Rows& rows, int64_t index) {
  return rows.data.address() + index * rows.stride;
}

inline constexpr float kLog2E = 1.44269504F;

// Its relative error grows with the argument, to 1e-5 where the result underflows.
__device__ inline float quick_exp(float value) { return fast_exp2(value * kLog2E); }

__device__ inline float sigmoid(float value) { return 1 / (1 + expf(-value)); }
__device__ inline float silu(float value) { return value / (1 + expf(-value)); }

__device__ inline float log_add(float a, float b) {
  const float high = fmaxf(a, b);
  return high == kMinusInfinity ? high : high + log1pf(expf(fminf(a, b) - high));
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

struct Min {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a < b ? a : b;
  }
};

// Over each run of `kLanes` lanes; all of them get the result.
template <int kLanes = kWarpSize, typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
  SFI_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

template <typename T>
struct Scanned {
  T before;  // of the lanes, or threads, before this one
  T total;
};

template <typename T, typename Combine>
__device__ Scanned<T> warp_scan(T value, T neutral, Combine combine) {
  Scanned<T> scanned{neutral, value};
  SFI_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = __shfl_xor_sync(kWholeWarp, scanned.total, distance);
    if ((lane_index() & distance) != 0) scanned.before = combine(other, scanned.before);
    scanned.total = combine(scanned.total, other);
  }
  return scanned;
}

// The block's threads share `count` items. Each reads four before it visits them, so that their
// loads overlap.
template <typename ItemAt, typename Visit>
__device__ void for_each_item(int count, ItemAt item_at, Visit visit) {
  constexpr int kAtOnce = 4;
  for (int first = thread_index(); first < count; first += kAtOnce * block_size()) {
    decltype(item_at(0)) items[kAtOnce];
    SFI_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      items[i] = item_at(Min()(first + i * block_size(), count - 1));
    SFI_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * block_size() < count) visit(first + i * block_size(), items[i]);
    }
  }
}

// Shared memory for one value of up to eight bytes from each warp.
struct ReduceRoom {
  alignas(8) unsigned char bytes[kWarpSize * 8];
};

// In a fixed order; every thread gets the result, and `room` is free again on return.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine, ReduceRoom& room) {
  T* of_warps = reinterpret_cast<T*>(room.bytes);
  value = warp_reduce(value, combine);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < block_size() / kWarpSize; ++warp)
    value = combine(value, of_warps[warp]);
  __syncthreads();
  return value;
}

// `room` is free again on return.
template <typename T, typename Combine>
__device__ Scanned<T> block_scan(T value, T neutral, Combine combine, ReduceRoom& room) {
  T* of_warps = reinterpret_cast<T*>(room.bytes);
  const Scanned<T> own = warp_scan(value, neutral, combine);
  if (lane_index() == 0) of_warps[warp_index()] = own.total;
  __syncthreads();
  const T of_warp = lane_index() < block_size() / kWarpSize ? of_warps[lane_index()] : neutral;
  __syncthreads();
  return {
      combine(warp_reduce(lane_index() < warp_index() ? of_warp : neutral, combine), own.before),
      warp_reduce(of_warp, combine)};
}

// Gives each thread the first of its `wanted` places from `count` on, in order of thread, and
// advances `count` in every thread.
__device__ inline int take_places(int wanted, int& count, ReduceRoom& room) {
  const Scanned<int> places = block_scan(wanted, 0, Add(), room);
  count += places.total;
  return count - places.total + places.before;
}

}  // namespace sfi::cuda
