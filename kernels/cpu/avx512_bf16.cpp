// MatrixKernels on pairs of bf16, with `vdpbf16ps`. The tests compile this file a second time with
// SFI_EMULATE_AVX512, so that it runs on any processor through SIMDe.
#include <algorithm>
#include <boost/mp11/algorithm.hpp>
#include <cstring>

#include "kernels/cpu/kernel_set.h"

#if defined(SFI_EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/setzero.h>
#include <simde/x86/avx512/storeu.h>
#define SFI_AVX512
#define SFI_VECTOR(type) simde##type
#elif defined(__x86_64__)
#include <immintrin.h>
#define SFI_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")))
#define SFI_VECTOR(type) type
#endif

#define SFI_UNROLL _Pragma("GCC unroll 24")

namespace sfi::cpu {

#ifdef SFI_AVX512
namespace {

using Floats = SFI_VECTOR(__m512);
using Pairs = SFI_VECTOR(__m512bh);

constexpr int64_t kLanes = 16;
constexpr int64_t kBlockVectors = 4;

SFI_AVX512 inline Pairs load_pairs(const void* from) {
  Pairs pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return pairs;
}

SFI_AVX512 inline Pairs splat_pair(float word) {
  const Floats words = _mm512_set1_ps(word);
  return load_pairs(&words);
}

using Sixteen = float __attribute__((vector_size(64)));
using Four = float __attribute__((vector_size(16)));

// In each quarter: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
SFI_AVX512 inline Sixteen interleaved_sums(const Sixteen& a, const Sixteen& b) {
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 4, 20, 5, 21, 8, 24, 9, 25, 12, 28, 13, 29) +
         __builtin_shufflevector(a, b, 2, 18, 3, 19, 6, 22, 7, 23, 10, 26, 11, 27, 14, 30, 15, 31);
}

// The sums of the lanes of each.
SFI_AVX512 inline Four sums_of(const Sixteen& a, const Sixteen& b, const Sixteen& c,
                               const Sixteen& d) {
  const Sixteen all = interleaved_sums(interleaved_sums(a, c), interleaved_sums(b, d));
  const auto half = __builtin_shufflevector(all, all, 0, 1, 2, 3, 4, 5, 6, 7) +
                    __builtin_shufflevector(all, all, 8, 9, 10, 11, 12, 13, 14, 15);
  return __builtin_shufflevector(half, half, 0, 1, 2, 3) +
         __builtin_shufflevector(half, half, 4, 5, 6, 7);
}

// The row in bf16, then what that rounding lost, which keeps decoding about as precise as f32.
SFI_AVX512 void pack_input(const float* row, int64_t size, DType /*type*/, float* packed) {
  const auto rest = [](float value) { return to_bf16(value - to_float(to_bf16(value))); };
  for (int64_t i = 0; i < size / 2; ++i) {
    packed[i] = pair_word(to_bf16(row[2 * i]), to_bf16(row[2 * i + 1]));
    packed[size / 2 + i] = pair_word(rest(row[2 * i]), rest(row[2 * i + 1]));
  }
}

// Four rows against kInputs inputs, each in kParts parts.
template <int kInputs, int kParts>
SFI_AVX512 __attribute__((always_inline)) inline void dot_step(
    const float* inputs, const std::array<const void*, kRuns>& rows, int64_t at, int64_t size,
    float* output, int64_t output_stride, Prefetcher* ahead) {
  Floats sums[kInputs][kRuns];
  SFI_UNROLL
  for (int i = 0; i < kInputs * kRuns; ++i) sums[i / kRuns][i % kRuns] = _mm512_setzero_ps();
  const int64_t end = at + size;
  do {
    Pairs elements[kRuns];
    SFI_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      elements[run] = load_pairs(static_cast<const Bf16*>(rows[run]) + at);
      if (ahead != nullptr) ahead->step();
    }
    SFI_UNROLL
    for (int i = 0; i < kInputs * kParts; ++i) {
      const Pairs input = load_pairs(inputs + i % kInputs * size + i / kInputs * (size >> 1));
      SFI_UNROLL
      for (int run = 0; run < kRuns; ++run)
        sums[i % kInputs][run] = _mm512_dpbf16_ps(sums[i % kInputs][run], elements[run], input);
    }
    inputs += kLanes;
    at += 2 * kLanes;
  } while (at < end);
  SFI_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    const Four products = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    std::memcpy(output + i * output_stride, &products, sizeof products);
  }
}

template <int kInputs, int kParts>
SFI_AVX512 void dot_of(const DotArgs args, int64_t first) {
  for (int64_t step = 0; step < args.steps; ++step) {
    dot_step<kInputs, kParts>(args.inputs + first * args.size, args.runs, step * args.size,
                              args.size, args.output + first * args.output_stride + step * kRuns,
                              args.output_stride, nullptr);
  }
}

// More inputs than kMaxPreciseRows come here only with the few rows that `dot_block` leaves.
void dot(const DotArgs& args) {
  if (args.num_inputs == 1) return dot_of<1, 2>(args, 0);
  if (args.num_inputs == 2) return dot_of<2, 2>(args, 0);
  if (args.num_inputs == kMaxPreciseRows) return dot_of<kMaxPreciseRows, 2>(args, 0);
  for (int64_t input = 0; input < args.num_inputs; ++input) dot_of<1, 1>(args, input);
}

template <int kInputs>
SFI_AVX512 void dot_block_of(const DotBlockArgs args, Prefetcher& given) {
  Prefetcher ahead = given;
  const auto* row = static_cast<const Bf16*>(args.rows);
  const std::array<const void*, kRuns> rows{row, row + args.size, row + 2 * args.size,
                                            row + 3 * args.size};
  for (int64_t first = 0; first < kDotBlockOutputs; first += kRuns) {
    dot_step<kInputs, 1>(args.inputs, rows, first * args.size, args.size, args.output + first,
                         args.output_stride, &ahead);
  }
  given = ahead;
}

void dot_block(const DotBlockArgs& args, Prefetcher& ahead) {
  boost::mp11::mp_with_index<kBlockRows>(args.num_inputs - 1,
                                         [&](auto last) { dot_block_of<last + 1>(args, ahead); });
}

// A row of bf16 is already a row of pairs, and bf16 holds any int8 exactly.
SFI_AVX512 void to_words(DType type, const void* elements, int64_t count, float* words) {
  if (type == DType::bf16) {
    std::memcpy(words, elements, count * sizeof(Bf16));
    return;
  }
  const auto* steps = static_cast<const Int8*>(elements);
  for (int64_t first = 0; first < count; first += kSizeMultiple) {
    std::array<uint16_t, kSizeMultiple> halves{};
    for (int64_t i = 0; i < kSizeMultiple; ++i)
      halves[i] = static_cast<uint16_t>(std::bit_cast<uint32_t>(to_float(steps[first + i])) >> 16);
    std::memcpy(words + first / 2, halves.data(), sizeof halves);
  }
}

template <int kRows, int kVectors>
SFI_AVX512 void multiply_block_of(const ProductArgs& given, Prefetcher& given_ahead) {
  const ProductArgs args = given;  // copies that the stores cannot alias
  Prefetcher ahead = given_ahead;
  Floats sums[kRows][kVectors]{};
  float* c = args.c;
  if (args.accumulate) {
    SFI_UNROLL
    for (int row = 0; row < kRows; ++row, c = afresh(c + args.c_stride)) {
      SFI_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = _mm512_loadu_ps(c + v * kLanes);
    }
  }
  const float* a = args.a;
  const float* b = args.b;
  do {
    SFI_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Pairs element = splat_pair(a[row * args.a_stride]);
      SFI_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = _mm512_dpbf16_ps(sums[row][v], element, load_pairs(b + v * kLanes));
    }
    for (int i = 0; i < prefetches_per_word(kLanes); ++i) ahead.step();
    b += args.b_stride;
  } while (++a != args.a + args.depth);
  c = afresh(args.c);
  SFI_UNROLL
  for (int row = 0; row < kRows; ++row, c = afresh(c + args.c_stride)) {
    SFI_UNROLL
    for (int v = 0; v < kVectors; ++v) _mm512_storeu_ps(c + v * kLanes, sums[row][v]);
  }
  given_ahead = ahead;
}

void multiply_block(const ProductArgs& args, Prefetcher& ahead) {
  boost::mp11::mp_with_index<kBlockRows * kBlockVectors>(
      (args.width / kLanes - 1) * kBlockRows + args.num_rows - 1, [&](auto shape) {
        multiply_block_of<shape % kBlockRows + 1, shape / kBlockRows + 1>(args, ahead);
      });
}

SFI_AVX512 double burn(int64_t rounds) {
  constexpr int kChains = 16;
  volatile float opaque = 0.5F;  // keeps the compiler from knowing or dropping the result
  const Pairs factor = splat_pair(opaque);
  Floats chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = _mm512_set1_ps(opaque + static_cast<float>(i));
  for (int64_t round = 0; round < rounds; ++round) {
    for (Floats& chain : chains) chain = _mm512_dpbf16_ps(chain, factor, factor);
  }
  for (const Floats& chain : chains) opaque = sums_of(chain, chain, chain, chain)[0];
  return 4.0 * kChains * kLanes * static_cast<double>(rounds);
}

constexpr MatrixKernels kKernels{kLanes,   kBlockVectors* kLanes, 2,   pack_input, dot, dot_block,
                                 to_words, multiply_block,        burn};

}  // namespace
#endif

#if defined(SFI_EMULATE_AVX512)
MatrixKernels emulated_avx512_bf16_kernels() { return kKernels; }
#else
std::optional<MatrixKernels> avx512_bf16_kernels() {
#ifdef SFI_AVX512
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    return kKernels;
  }
#endif
  return std::nullopt;
}
#endif

}  // namespace sfi::cpu
