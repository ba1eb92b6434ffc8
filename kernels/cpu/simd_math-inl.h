// Vector types and elementary functions. Included by simd.cpp once for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;
using Four = hn::Vec128<float>;

constexpr Floats kFloats;
constexpr hn::Full128<float> kFour;
constexpr Ints kInts;
constexpr Words kWords;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr float kLog2E = std::numbers::log2e_v<float>;

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kFloats, to); }
HWY_INLINE float sum_of(Vec value) { return hn::GetLane(hn::SumOfLanes(kFloats, value)); }
HWY_INLINE float max_of(Vec value) { return hn::GetLane(hn::MaxOfLanes(kFloats, value)); }

// kLanes elements, in order.
HWY_INLINE Vec load(const Bf16* from) {
  const hn::Rebind<hwy::bfloat16_t, Floats> narrow;
  return hn::PromoteTo(kFloats, hn::LoadU(narrow, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}

HWY_INLINE Vec load(const F16* from) {
  const hn::Rebind<hwy::float16_t, Floats> narrow;
  return hn::PromoteTo(kFloats, hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE Vec load(const int8_t* from) {
  const hn::Rebind<int8_t, Floats> narrow;
  return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(narrow, from)));
}

HWY_INLINE Vec load(const Int8* from) { return load(&from->steps); }

// From one stored row of `size` elements to the next.
template <typename T>
constexpr int64_t row_stride(int64_t size) {
  return std::is_same_v<T, int8_t> ? int8_row_bytes(size) : size;
}

// 2 * kLanes elements, as they are stored.
HWY_INLINE hn::Vec<Words> load_words(const Bf16* from) {
  const hn::Repartition<uint16_t, Floats> halves;
  return hn::BitCast(kWords, hn::LoadU(halves, reinterpret_cast<const uint16_t*>(from)));
}

// The even or the odd bf16 elements of `words`, which take one instruction each and no shuffle.
template <int kHalf>
HWY_INLINE Vec half_of(hn::Vec<Words> words) {
  return hn::BitCast(kFloats, kHalf == 0 ? hn::ShiftLeft<16>(words)
                                         : hn::And(words, hn::Set(kWords, 0xFFFF0000U)));
}

// One half of 2 * kLanes elements: for bf16 as above, and otherwise the first or the second.
template <int kHalf, typename T>
HWY_INLINE Vec load_half(const T* from) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return half_of<kHalf>(load_words(from));
  } else {
    return load(from + kHalf * kLanes);
  }
}

// Keeps `value` in a register, and the work on it in the order written. Where a loop needs all 16
// of AVX2's registers, the compiler would otherwise reorder it and spill.
HWY_INLINE void pin([[maybe_unused]] Vec& value) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(value.raw));
#endif
}

template <typename Tag>
HWY_INLINE Four folded(Tag /*tag*/, hn::Vec<Tag> value) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return value;
  } else {
    const hn::Half<Tag> half;
    return folded(half, hn::Add(hn::LowerHalf(half, value), hn::UpperHalf(half, value)));
  }
}

HWY_INLINE Vec interleaved_sums(Vec a, Vec b) {
  return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
}

// In each block of four lanes, the sums of that block of a, b, c and d.
HWY_INLINE Vec block_sums_of(Vec a, Vec b, Vec c, Vec d) {
  return interleaved_sums(interleaved_sums(a, c), interleaved_sums(b, d));
}

// The sums of the lanes of a, b, c and d.
HWY_INLINE Four sums_of(Vec a, Vec b, Vec c, Vec d) {
  return folded(kFloats, block_sums_of(a, b, c, d));
}

// 2^x for x from -0.5 to 0.5.
template <bool kRough>
HWY_INLINE Vec exp2_near_zero(Vec x) {
  if constexpr (kRough) {
    const Vec power = hn::MulAdd(x, splat(5.500893e-2F), splat(2.4221096e-1F));
    return hn::MulAdd(x, hn::MulAdd(x, power, splat(6.932829e-1F)), splat(1));
  } else {
    Vec power = hn::MulAdd(x, splat(1.32647e-3F), splat(9.671513e-3F));
    power = hn::MulAdd(x, power, splat(5.550734e-2F));
    power = hn::MulAdd(x, power, splat(2.4022242e-1F));
    return hn::MulAdd(x, hn::MulAdd(x, power, splat(6.93147e-1F)), splat(1));
  }
}

// 2^x for x up to 127, within 3e-7 of the value, or 1.1e-4 for a result that is rounded to bf16.
// It is exactly 0 below 2^-110, which keeps subnormal numbers, slow on some processors, out of
// later products.
template <bool kRough = false>
HWY_INLINE Vec exp2(Vec x) {
#if HWY_ARCH_X86 && HWY_MAX_BYTES == 64
  const Vec whole = hn::Round(x);
  const Vec scaled{_mm512_scalef_ps(exp2_near_zero<kRough>(hn::Sub(x, whole)).raw, whole.raw)};
#else
  const Vec rounder = splat(0x1.8p23F);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = hn::Add(x, rounder);
  const Vec power = exp2_near_zero<kRough>(hn::Sub(x, hn::Sub(shifted, rounder)));
  const Vec scaled = hn::BitCast(kFloats, hn::Add(hn::BitCast(kWords, power),
                                                  hn::ShiftLeft<23>(hn::BitCast(kWords, shifted))));
#endif
  return hn::IfThenZeroElse(hn::Lt(x, splat(-110)), scaled);
}

HWY_INLINE Vec exp(Vec x) { return exp2(hn::Mul(x, splat(kLog2E))); }

// For positive, finite x.
HWY_INLINE Vec log(Vec x) { return hn::Log(kFloats, x); }

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
