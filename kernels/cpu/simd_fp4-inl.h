// Products with MXFP4 weights. Included by simd.cpp once for each instruction set.
//
// Codes become numbers by shuffles of a table in a register. Those leave a block's elements out of
// order, so the inputs are packed in the same order.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

constexpr int kFp4Vectors = kFp4Block / kLanes;  // in a block

template <size_t kSize, typename Entry>
constexpr auto table_of(Entry entry) {
  std::array<decltype(entry(0)), kSize> table{};
  for (size_t i = 0; i < kSize; ++i) table[i] = entry(i);
  return table;
}

// A load broadcasts a scale for free, where making it would take two shuffles.
constexpr auto kFp4ScaleTable = table_of<256>([](size_t i) { return fp4_scale(i); });
// Each value's two bytes as bf16, and twice the value.
template <int kByte>
alignas(16) constexpr auto kFp4Bytes = table_of<16>([](size_t i) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(kFp4Values[i]) >> (16 + 8 * kByte));
});
constexpr auto kFp4Doubled =
    table_of<16>([](size_t i) { return static_cast<int8_t>(2 * kFp4Values[i]); });

// The element that load_fp4_block puts in each place.
constexpr auto kFp4Order = table_of<kFp4Block>([](size_t place) {
  const size_t vector = place / kLanes, lane = place % kLanes;
  if (kLanes == 16) return 2 * lane + vector;
  const size_t byte = vector % 4 / 2 * 8 + lane % 4 * 2 + vector % 2;
  return 2 * byte + lane / 4 + vector / 4;
});

inline void pack_for_fp4(const float* row, int64_t size, float* packed) {
  for (int64_t block = 0; block < size; block += kFp4Block) {
    for (int64_t i = 0; i < kFp4Block; ++i) packed[block + i] = row[block + kFp4Order[i]];
  }
}

HWY_INLINE void load_fp4_block(const uint8_t* from, Vec (&to)[kFp4Vectors]) {
#if HWY_MAX_BYTES == 64
  const auto pairs = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, Floats>(), from));
  const Vec values = load(kFp4Values.data());
  to[0] = hn::TableLookupLanes(values,
                               hn::IndicesFromVec(kFloats, hn::And(pairs, hn::Set(kInts, 0xF))));
  to[1] = hn::TableLookupLanes(values, hn::IndicesFromVec(kFloats, hn::ShiftRight<4>(pairs)));
#else
  const hn::Repartition<uint8_t, Floats> bytes;
  const auto pairs = hn::BitCast(kWords, hn::LoadDup128(bytes, from));
  // The first 128 bits take the low codes, and the next 128 the high ones.
  static constexpr uint32_t kShifts[] = {0, 0, 0, 0, 4, 4, 4, 4};
  for (int part = 0; part < kFp4Vectors / 4; ++part) {
    const auto moved = pairs >> hn::LoadU(kWords, kShifts + part * kLanes);
    const auto codes = hn::And(hn::BitCast(bytes, moved), hn::Set(bytes, 0xF));
    const auto low = hn::TableLookupBytes(hn::LoadDup128(bytes, kFp4Bytes<0>.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(bytes, kFp4Bytes<1>.data()), codes);
    const auto first = hn::BitCast(kWords, hn::InterleaveLower(bytes, low, high));
    const auto second = hn::BitCast(kWords, hn::InterleaveUpper(bytes, low, high));
    to[4 * part] = half_of<0>(first);
    to[4 * part + 1] = half_of<1>(first);
    to[4 * part + 2] = half_of<0>(second);
    to[4 * part + 3] = half_of<1>(second);
  }
#endif
}

template <int kInputs>
HWY_INLINE void dot_fp4_step(const DotArgs& args, int64_t first_input, int64_t step) {
  const int64_t num_blocks = args.size / kFp4Block;
  Vec totals[kInputs][kRuns];
  for (int i = 0; i < kInputs * kRuns; ++i) totals[i / kRuns][i % kRuns] = splat(0);
  const float* inputs = args.inputs + first_input * args.size;
  for (int64_t block = step * num_blocks; block < (step + 1) * num_blocks; ++block) {
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run) {
      Vec elements[kFp4Vectors];
      load_fp4_block(static_cast<const uint8_t*>(args.runs[run]) + block * kFp4Block / 2, elements);
      const Vec scale = splat(kFp4ScaleTable[args.exponents[run][block]]);
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        const float* input = afresh(inputs) + i * args.size;
        Vec sum = hn::Mul(elements[0], load(input));
        for (int part = 1; part < kFp4Vectors; ++part)
          sum = hn::MulAdd(elements[part], load(input + part * kLanes), sum);
        totals[i][run] = hn::MulAdd(sum, scale, totals[i][run]);
      }
    }
    inputs += kFp4Block;
  }
  for (int i = 0; i < kInputs; ++i) {
    hn::StoreU(sums_of(totals[i][0], totals[i][1], totals[i][2], totals[i][3]), kFour,
               args.output + (first_input + i) * args.output_stride + step * kRuns);
  }
}

inline HWY_NOINLINE void dot_fp4(const DotArgs& given) {
  const DotArgs args = given;  // a copy that the stores cannot alias
  for (int64_t step = 0; step < args.steps; ++step) {
    int64_t input = 0;
    for (; args.num_inputs - input >= 3; input += 3) dot_fp4_step<3>(args, input, step);
    if (args.num_inputs - input == 2) dot_fp4_step<2>(args, input, step);
    if (args.num_inputs - input == 1) dot_fp4_step<1>(args, input, step);
  }
}

inline void fp4_to_words(const Fp4Pair* row, const uint8_t* exponents, const Range& columns,
                         bool to_pairs, float* words) {
  const hn::Full128<uint8_t> bytes;
  const hn::Full128<int8_t> doubled;
  const hn::Full128<uint16_t> shorts;
  const auto table = hn::BitCast(bytes, hn::LoadU(doubled, kFp4Doubled.data()));
  for (int64_t at = 0; at < columns.count; at += kMostLanes) {
    const auto column = static_cast<uint64_t>(columns.first + at);
    const auto pairs =
        hn::PromoteTo(shorts, hn::LoadU(hn::Full64<uint8_t>(), &row[column / 2].bits));
    const auto codes =
        hn::And(hn::BitCast(bytes, hn::Or(pairs, hn::ShiftLeft<4>(pairs))), hn::Set(bytes, 0xF));
    int8_t steps[kMostLanes];
    hn::StoreU(hn::BitCast(doubled, hn::TableLookupBytes(table, codes)), doubled, steps);
    const Vec factor = hn::Mul(splat(kFp4ScaleTable[exponents[column / kFp4Block]]), splat(0.5F));
    for (int64_t i = 0; i < kMostLanes; i += kLanes)
      store_words(hn::Mul(load(steps + i), factor), to_pairs, at + i, words);
  }
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
