// MatrixKernels on pairs of bf16, with `vdpbf16ps`. The tests compile this file a second time with
// SFI_EMULATE_AVX512, so that it runs on any processor through SIMDe.
#include <algorithm>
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
constexpr int kMaxDotInputs = 6;
// With more inputs than this, a second product for each no longer hides behind memory.
constexpr int kMaxPreciseInputs = 3;
constexpr int64_t kPairedSteps = 4;  // of values at a time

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

// One row of each run against kInputs inputs, each in kParts parts.
template <int kInputs, int kParts>
SFI_AVX512 __attribute__((always_inline)) inline void dot_step(const DotArgs& args,
                                                               int64_t first_input, int64_t step) {
  Floats sums[kInputs][kRuns];
  SFI_UNROLL
  for (int i = 0; i < kInputs * kRuns; ++i) sums[i / kRuns][i % kRuns] = _mm512_setzero_ps();
  const float* inputs = args.inputs + first_input * args.size;
  int64_t at = step * args.size;
  const int64_t end = at + args.size;
  do {
    Pairs elements[kRuns];
    SFI_UNROLL
    for (int run = 0; run < kRuns; ++run)
      elements[run] = load_pairs(static_cast<const Bf16*>(args.runs[run]) + at);
    SFI_UNROLL
    for (int i = 0; i < kInputs * kParts; ++i) {
      const Pairs input =
          load_pairs(inputs + i % kInputs * args.size + i / kInputs * (args.size >> 1));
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
    std::memcpy(args.output + (first_input + i) * args.output_stride + step * kRuns, &products,
                sizeof products);
  }
}

template <int kInputs>
SFI_AVX512 void dot_precisely(const DotArgs args) {
  for (int64_t step = 0; step < args.steps; ++step) dot_step<kInputs, 2>(args, 0, step);
}

// The last kLast inputs follow whole passes of kMaxDotInputs.
template <int kLast>
SFI_AVX512 void dot_in_passes(const DotArgs args) {
  for (int64_t step = 0; step < args.steps; ++step) {
    for (int64_t input = 0; input < args.num_inputs - kLast; input += kMaxDotInputs)
      dot_step<kMaxDotInputs, 1>(args, input, step);
    dot_step<kLast, 1>(args, args.num_inputs - kLast, step);
  }
}

void dot(const DotArgs& args) {
  constexpr std::array kFew{dot_precisely<1>, dot_precisely<2>, dot_precisely<kMaxPreciseInputs>};
  constexpr std::array kMany{dot_in_passes<1>, dot_in_passes<2>, dot_in_passes<3>,
                             dot_in_passes<4>, dot_in_passes<5>, dot_in_passes<kMaxDotInputs>};
  if (args.num_inputs == 0) return;
  const int64_t last = args.num_inputs - 1;
  (last < kMaxPreciseInputs ? kFew.at(last) : kMany.at(last % kMaxDotInputs))(args);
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

// PanelArgs' product, on rows of `c` that lie `c_stride` apart.
template <int kRows, int kVectors>
SFI_AVX512 inline void multiply_block(const PanelArgs& args, int64_t first_row,
                                      int64_t c_stride = kVectors * kLanes) {
  float* c = args.c + first_row * c_stride;
  Floats sums[kRows][kVectors];
  SFI_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* own = c + i / kVectors * c_stride + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = args.accumulate ? _mm512_loadu_ps(own) : _mm512_setzero_ps();
  }
  const float* a = args.a + first_row * args.a_row_stride;
  const float* b = args.b;
  for (int64_t k = 0; k < args.depth; ++k, a += args.a_depth_stride, b += kVectors * kLanes) {
    SFI_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Pairs element = splat_pair(a[row * args.a_row_stride]);
      SFI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = _mm512_dpbf16_ps(sums[row][v], element, load_pairs(b + v * kLanes));
      }
    }
  }
  SFI_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    _mm512_storeu_ps(c + i / kVectors * c_stride + i % kVectors * kLanes,
                     sums[i / kVectors][i % kVectors]);
}

// `vdpbf16ps` is slow to finish, so take eight rows at once where there are that many.
template <int kVectors>
SFI_AVX512 void multiply_panel(const PanelArgs& args) {
  int64_t row = 0;
  for (; args.num_rows - row >= 2 * kBlockRows; row += 2 * kBlockRows) {
    multiply_block<2 * kBlockRows, kVectors>(args, row);
  }
  if (row < args.num_rows) multiply_block<kBlockRows, kVectors>(args, row);
}

void multiply(const PanelArgs& args) {
  if (args.width == kLanes) multiply_panel<1>(args);
  if (args.width == 2 * kLanes) multiply_panel<2>(args);
  if (args.width == 3 * kLanes) multiply_panel<3>(args);
}

// A word holds one element of two tokens, from neighbouring runs.
SFI_AVX512 inline void pair_values(const MixArgs& args, int64_t step, int64_t first, float* words) {
  using Halves = uint16_t __attribute__((vector_size(64)));
  SFI_UNROLL
  for (int i = 0; i < kRuns; ++i, words += 2 * kLanes) {
    const int64_t at = step * args.head_dim + first + i % 2 * (2 * kLanes);
    Halves a, b;
    std::memcpy(&a, args.runs[i & 2] + at, sizeof a);
    std::memcpy(&b, args.runs[i | 1] + at, sizeof b);
    __builtin_prefetch(args.runs[i & 2] + at + kPairedSteps * args.head_dim);
    __builtin_prefetch(args.runs[i | 1] + at + kPairedSteps * args.head_dim);
    const Halves low =
        __builtin_shufflevector(a, b, 0, 32, 1, 33, 2, 34, 3, 35, 4, 36, 5, 37, 6, 38, 7, 39, 8, 40,
                                9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47);
    const Halves high =
        __builtin_shufflevector(a, b, 16, 48, 17, 49, 18, 50, 19, 51, 20, 52, 21, 53, 22, 54, 23,
                                55, 24, 56, 25, 57, 26, 58, 27, 59, 28, 60, 29, 61, 30, 62, 31, 63);
    std::memcpy(words, &low, sizeof low);
    std::memcpy(words + kLanes, &high, sizeof high);
  }
}

// In place. Lines are set as far as a multiple of kLogitsMultiple.
SFI_AVX512 inline void pair_weights(float* line, int64_t count) {
  using Words = uint32_t __attribute__((vector_size(64)));
  using Narrow = uint16_t __attribute__((vector_size(32)));
  for (int64_t at = 0; at < count; at += kLanes) {
    Words bits;
    std::memcpy(&bits, line + at, sizeof bits);
    const Narrow rounded = __builtin_convertvector((bits + 0x8000U) >> 16U, Narrow);
    std::memcpy(line + at / 2, &rounded, sizeof rounded);
  }
}

SFI_AVX512 void mix(const MixArgs& args) {
  constexpr int kVectors = kPairedMixMultiple / kLanes;
  constexpr int64_t kWordsPerStep = kRuns / 2;
  for (int64_t row = 0; row < args.num_rows; ++row)
    pair_weights(args.weights + row * kMixLine, args.steps * kRuns);
  alignas(64) float words[kPairedSteps * kWordsPerStep * kPairedMixMultiple];
  for (int64_t step = 0; step < args.steps; step += kPairedSteps) {
    const int64_t count = std::min(kPairedSteps, args.steps - step);
    for (int64_t first = 0; first < args.head_dim; first += kPairedMixMultiple) {
      for (int64_t i = 0; i < count; ++i)
        pair_values(args, step + i, first, words + i * kWordsPerStep * kPairedMixMultiple);
      const PanelArgs panel{args.weights + step * kWordsPerStep,
                            kMixLine,
                            1,
                            words,
                            args.sums + first,
                            args.num_rows,
                            count * kWordsPerStep,
                            kPairedMixMultiple,
                            true};
      int64_t row = 0;
      for (; args.num_rows - row >= 6; row += 6)
        multiply_block<6, kVectors>(panel, row, args.head_dim);
      for (; args.num_rows - row >= 3; row += 3)
        multiply_block<3, kVectors>(panel, row, args.head_dim);
      if (args.num_rows - row == 2) multiply_block<2, kVectors>(panel, row, args.head_dim);
      if (args.num_rows - row == 1) multiply_block<1, kVectors>(panel, row, args.head_dim);
    }
  }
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

constexpr MatrixKernels kKernels{kLanes, 2, pack_input, dot, to_words, multiply, burn, mix};

}  // namespace
#endif

#if defined(SFI_EMULATE_AVX512)
MatrixKernels emulated_avx512_bf16_kernels() { return kKernels; }
#else
std::optional<MatrixKernels> avx512_bf16_kernels() {
#ifdef SFI_AVX512
  // Intel's `vdpbf16ps` does half the arithmetic of its f32 instructions in the same time.
  if (__builtin_cpu_is("intel")) return std::nullopt;
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    return kKernels;
  }
#endif
  return std::nullopt;
}
#endif

}  // namespace sfi::cpu
