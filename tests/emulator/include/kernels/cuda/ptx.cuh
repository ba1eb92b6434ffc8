// Takes the place of the product's header of this name, so that g++ can compile the kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "common/numbers.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/threads.h"
#include "tests/emulator/warp.h"

#define SFI_UNROLL
#define SFI_NO_UNROLL
#define SFI_UNROLL_4
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#define threadIdx (sfi::emulator::coordinates().thread)
#define blockIdx (sfi::emulator::coordinates().block)
#define blockDim (sfi::emulator::coordinates().block_size)
#define gridDim (sfi::emulator::coordinates().grid_size)

// CUDA's own device functions.

inline void __syncthreads() { sfi::emulator::sync_block(); }
inline void __syncwarp() { sfi::emulator::ballot(false); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline void atomicAdd(unsigned long long* sum, unsigned long long amount) { *sum += amount; }
inline void atomicAdd(unsigned* sum, unsigned amount) { *sum += amount; }

inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xFFU) << 8 * i;
  return word;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  sfi::emulator::require(mask == ~0U, "only whole warps are emulated");
  return sfi::emulator::ballot(vote);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  sfi::emulator::require(mask == ~0U, "only whole warps are emulated");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = sfi::emulator::shuffle_xor(bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline void sincospi(double half_turns, double* sine, double* cosine) {
  const double angle = std::fmod(half_turns, 2) * std::numbers::pi;
  *sine = std::sin(angle);
  *cosine = std::cos(angle);
}

namespace sfi::cuda {

template <typename Args>
void launch_kernel(void (*kernel)(Args), dim3 grid, unsigned threads, size_t shared_bytes,
                   cudaStream_t stream, bool starts_early, const Args& args) {
  static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= 4096);
  emulator::launch(reinterpret_cast<const void*>(kernel), typeid(Args), grid, threads, shared_bytes,
                   stream, [kernel, args, starts_early] {
                     emulator::has_waited() = false;
                     kernel(args);
                     emulator::require(emulator::has_waited() || !starts_early,
                                       "a kernel that starts early ends without waiting");
                   });
}

inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels() { emulator::has_waited() = true; }

inline void prefetch_to_l2(const void* from, int bytes) {
  emulator::require(reinterpret_cast<uintptr_t>(from) % 16 == 0 && bytes % 16 == 0,
                    "a prefetch is misaligned");
  emulator::Gpu::current().check_range(from, bytes);
}

inline uint4 load_once(const void* from, bool read) {
  return read ? *static_cast<const uint4*>(from) : uint4{};
}

template <typename T>
T& shared_memory() {
  return *static_cast<T*>(emulator::shared_bytes());
}

inline uint32_t pack_bf16(float low, float high) {
  return to_bf16(low).bits | (uint32_t{to_bf16(high).bits} << 16);
}
inline uint16_t float_to_f16(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}
inline float f16_to_float(uint16_t bits) { return to_float(F16{bits}); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline void copy_async(void* to, const void* from, bool read) {
  emulator::start_copy(to, from, read);
}
inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&fragments)[4], const void* row) {
  emulator::load_matrices(fragments, row, kTransposed);
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(c, a, b0, b1, DType::bf16);
}

inline void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(c, a, b0, b1, DType::f16);
}

}  // namespace sfi::cuda
