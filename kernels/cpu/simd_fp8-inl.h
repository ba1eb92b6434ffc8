// Products with FP8 weights. Included by simd.cpp once for each instruction set.
//
// Elements become f32 by way of f16, whose conversion takes subnormal numbers at full speed. They
// are then kFp8InF16 times too small, which the scales make up for. On narrow vectors that is too
// slow to keep up with memory, so a product with few rows moves the bits into place itself.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

// 2 * kLanes elements, in order.
HWY_INLINE void load_fp8(const Fp8* from, Vec& first, Vec& second) {
  const hn::Repartition<int16_t, Floats> shorts;
  const hn::Half<decltype(shorts)> half;
  const hn::Rebind<int8_t, decltype(shorts)> bytes;
  const hn::Rebind<hwy::float16_t, Floats> halves;
  const auto wide = hn::PromoteTo(shorts, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(from)));
  // The sign was extended, so it now stands in the top two bits, and the lower one must go.
  const auto bits = hn::And(hn::ShiftLeft<7>(wide), hn::Set(shorts, int16_t{~0x4000}));
  first = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::LowerHalf(half, bits)));
  second = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::UpperHalf(half, bits)));
}

constexpr bool kMovesFp8Bits = kLanes < 16;
// Bits that are moved give a value 2^120 times too small. The input makes up for half of that, so
// that no product underflows, and the sum for the rest.
constexpr float kFp8InputFactor = kMovesFp8Bits ? 0x1p60F : 1;
constexpr float kFp8SumFactor = kMovesFp8Bits ? 0x1p60F : kFp8InF16;
constexpr int kFp8Vectors = kMovesFp8Bits ? 4 : 2;  // of elements, in a step of a product

// Each vector of a step takes one byte from every word.
inline void pack_for_fp8(const float* row, int64_t size, float* packed) {
  if (!kMovesFp8Bits) return void(std::copy_n(row, size, packed));
  for (int64_t block = 0; block < size; block += 4 * kLanes) {
    for (int64_t i = 0; i < 4 * kLanes; ++i)
      packed[block + i] = row[block + i % kLanes * 4 + i / kLanes] * kFp8InputFactor;
  }
}

HWY_INLINE void load_fp8_step(const Fp8* from, Vec (&to)[4]) {
  if (!kMovesFp8Bits) return load_fp8(from, to[0], to[1]);
  const hn::Repartition<int16_t, Floats> shorts;
  const auto pairs = hn::BitCast(shorts, hn::LoadU(hn::Repartition<uint8_t, Floats>(),
                                                   reinterpret_cast<const uint8_t*>(from)));
  // As bf16, without the copies of the sign that the shift leaves in the exponent.
  const auto mask = hn::Set(shorts, static_cast<int16_t>(0x87F0));
  const auto even = hn::BitCast(kWords, hn::And(hn::ShiftRight<4>(hn::ShiftLeft<8>(pairs)), mask));
  const auto odd = hn::BitCast(kWords, hn::And(hn::ShiftRight<4>(pairs), mask));
  to[0] = half_of<0>(even);
  to[1] = half_of<0>(odd);
  to[2] = half_of<1>(even);
  to[3] = half_of<1>(odd);
}

// Adds the products of the columns from `first` to `end`, which share a scale, to `totals`.
template <int kInputs>
HWY_INLINE void dot_fp8_columns(const DotArgs& args, const float* inputs, int64_t step,
                                int64_t first, int64_t end, Vec (&totals)[kInputs][kRuns]) {
  constexpr int kAtOnce = kLanes == 16 || kInputs == 1 ? kRuns : 2;  // what the registers hold
  const int64_t scale_index =
      step * scales_per_row(args.size, args.scale_shift) + (first >> args.scale_shift);
  for (int first_run = 0; first_run < kRuns; first_run += kAtOnce) {
    Vec sums[kInputs][kAtOnce];
    for (int i = 0; i < kInputs * kAtOnce; ++i) sums[i / kAtOnce][i % kAtOnce] = splat(0);
    int64_t at = first;
    do {
      for (int run = 0; run < kAtOnce; ++run) {
        Vec elements[4];
        load_fp8_step(static_cast<const Fp8*>(args.runs[first_run + run]) + step * args.size + at,
                      elements);
        for (int i = 0; i < kInputs * kFp8Vectors; ++i) {
          const int input = i % kInputs, part = i / kInputs;
          sums[input][run] =
              hn::MulAdd(elements[part], load(inputs + input * args.size + at + part * kLanes),
                         sums[input][run]);
        }
      }
      at += kFp8Vectors * kLanes;
    } while (at < end);
    for (int run = 0; run < kAtOnce; ++run) {
      const Vec scale = splat(args.scales[first_run + run][scale_index]);
      for (int i = 0; i < kInputs; ++i)
        totals[i][first_run + run] = hn::MulAdd(sums[i][run], scale, totals[i][first_run + run]);
    }
  }
}

template <int kInputs>
HWY_INLINE void dot_fp8_step(const DotArgs& args, int64_t first_input, int64_t step) {
  Vec totals[kInputs][kRuns];
  for (int i = 0; i < kInputs * kRuns; ++i) totals[i / kRuns][i % kRuns] = splat(0);
  const int64_t width = int64_t{1} << args.scale_shift;
  for (int64_t first = 0; first < args.size; first += width) {
    dot_fp8_columns(args, args.inputs + first_input * args.size, step, first,
                    std::min(first + width, args.size), totals);
  }
  for (int i = 0; i < kInputs; ++i) {
    hn::StoreU(hn::Mul(sums_of(totals[i][0], totals[i][1], totals[i][2], totals[i][3]),
                       hn::Set(kFour, kFp8SumFactor)),
               kFour, args.output + (first_input + i) * args.output_stride + step * kRuns);
  }
}

inline HWY_NOINLINE void dot_fp8(const DotArgs& given) {
  const DotArgs args = given;  // a copy that the stores cannot alias
  for (int64_t step = 0; step < args.steps; ++step) {
    int64_t input = 0;
    for (; args.num_inputs - input >= 4; input += 4) dot_fp8_step<4>(args, input, step);
    if (args.num_inputs - input == 3) dot_fp8_step<3>(args, input, step);
    if (args.num_inputs - input == 2) dot_fp8_step<2>(args, input, step);
    if (args.num_inputs - input == 1) dot_fp8_step<1>(args, input, step);
  }
}

// Writes kLanes staged weights from place `at` on, as f32 or in pairs of bf16.
HWY_INLINE void store_words(Vec values, bool to_pairs, int64_t at, float* words) {
  if (!to_pairs) return store(values, words + at);
  const auto half = hn::Set(kWords, 0x8000U);  // adding it rounds to nearest
  const hn::Rebind<uint16_t, Floats> narrow;
  const auto bits = hn::ShiftRight<16>(hn::Add(hn::BitCast(kWords, values), half));
  hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(kInts, bits)), narrow,
             reinterpret_cast<uint16_t*>(words) + at);
}

inline void fp8_to_words(const Fp8* elements, int64_t count, float scale, bool to_pairs,
                         float* words) {
  const Vec factor = splat(scale * kFp8InF16);
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    Vec low, high;
    load_fp8(elements + at, low, high);
    store_words(hn::Mul(low, factor), to_pairs, at, words);
    store_words(hn::Mul(high, factor), to_pairs, at + kLanes, words);
  }
  for (; at < count; ++at) words[at] = to_float(elements[at]) * scale;
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
