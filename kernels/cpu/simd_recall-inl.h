// Recall's loops. Included by simd.cpp once for each instruction set.
//
// A scan adds up whole weights by table: four sign bits choose one of 16 bytes, which a shuffle
// does for a vector of tokens at once. An entry is the sum of the sizes of those of its four
// weights whose sign the key shares. It is at most 60, so that four entries add up in a byte.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

using SignBytes = hn::Repartition<uint8_t, Floats>;
using SignHalves = hn::Repartition<uint16_t, Floats>;
constexpr SignBytes kSignBytes;
constexpr SignHalves kSignHalves;
constexpr int64_t kScanTokens = hn::MaxLanes(kSignBytes);
constexpr int kMostScanHeads = 4;
constexpr int64_t kLinesAhead = ceil_div(kScanTokens * 21 / 8, kCacheLineBytes);

// One query head's guess for a token is the logit of its block's means, plus `offset`, plus
// `factor` times its sum of entries.
struct ScanTables {
  // The table of channels 16m + 4j to 16m + 4j + 3 starts at entries[j][16m].
  alignas(64) uint8_t entries[4][kMostScannedChannels];
  float offset, factor;
};

// [half of eight channels][channel of that half][entry]: where that entry finds its term, in a line
// that holds each channel's size if its weight is negative, and then if it is positive.
constexpr auto kTermPlaces = [] {
  std::array<uint8_t, size_t{2} * 4 * 16> places{};
  for (size_t i = 0; i < places.size(); ++i)
    places[i] = static_cast<uint8_t>(2 * (i / 16) + (i % 16 >> (i / 16 % 4) & 1));
  return places;
}();

HWY_INLINE void make_scan_tables(const ScanArgs& args, int head, ScanTables& tables) {
  const SketchLayout& layout = args.layout;
  const float* query = args.queries + int64_t{head} * layout.head_dim;
  const Bf16* spreads = args.spreads;
  Vec largest = splat(SketchLayout::kLeastScale);
  for (int64_t i = 0; i < layout.head_dim; i += kLanes)
    largest = hn::Max(largest, hn::Abs(load(query + i) * load(spreads + i)));
  const float unit = max_of(largest) / ChooseRecalledArgs::kMostWeight;
  const Vec per_unit = splat(ChooseRecalledArgs::kMostWeight / max_of(largest));
  alignas(64) int8_t weights[kMostScannedChannels] = {};
  const hn::Rebind<int8_t, Floats> narrow;
  Vec sizes = splat(0);
  for (int64_t i = 0; i < layout.head_dim; i += kLanes) {
    const auto whole = hn::NearestInt(load(query + i) * load(spreads + i) * per_unit);
    hn::StoreU(hn::DemoteTo(narrow, whole), narrow, weights + i);
    sizes = sizes + hn::Abs(hn::ConvertTo(kFloats, whole));
  }
  tables.factor = 2 * unit * args.scale;
  tables.offset = -args.scale * unit * sum_of(sizes) - args.lse[head];

  const hn::RebindToSigned<SignBytes> signed_bytes;
  for (int64_t i = 0; i < layout.head_dim; i += kScanTokens) {
    const auto own = hn::Load(signed_bytes, weights + i);
    const auto above = hn::BitCast(kSignBytes, hn::Max(own, hn::Zero(signed_bytes)));
    const auto below = above - hn::BitCast(kSignBytes, own);
    const hn::Vec<SignBytes> terms[] = {hn::InterleaveLower(kSignBytes, below, above),
                                        hn::InterleaveUpper(kSignBytes, below, above)};
    for (size_t j = 0; j < 4; ++j) {
      auto table = hn::Zero(kSignBytes);
      for (size_t term = 0; term < 4; ++term) {
        table = table + hn::TableLookupBytes(
                            terms[j / 2],
                            hn::LoadDup128(kSignBytes, &kTermPlaces[(j % 2 * 4 + term) * 16]));
      }
      hn::Store(table, kSignBytes, tables.entries[j] + i);
    }
  }
}

// For each head and block: all of a guess that does not depend on the signs.
template <int kHeads>
HWY_INLINE void find_offsets(const ScanArgs& args, int first_head, const Bf16* sketch,
                             const ScanTables* tables, float (*offsets)[kBlocksPerPage]) {
  const int64_t size = args.layout.head_dim;
  Vec sums[kHeads][kBlocksPerPage];
  for (auto& of_head : sums) {
    for (Vec& sum : of_head) sum = splat(0);
  }
  for (int64_t i = 0; i < size; i += kLanes) {
    for (int64_t block = 0; block < kBlocksPerPage; ++block) {
      const Vec means = load(sketch + args.layout.key_means() + block * size + i);
      for (int head = 0; head < kHeads; ++head) {
        sums[head][block] = hn::MulAdd(load(args.queries + (first_head + head) * size + i), means,
                                       sums[head][block]);
      }
    }
  }
  for (int head = 0; head < kHeads; ++head) {
    const Four logits = sums_of(sums[head][0], sums[head][1], sums[head][2], sums[head][3]);
    hn::StoreU(hn::MulAdd(logits, hn::Set(kFour, args.scale), hn::Set(kFour, tables[head].offset)),
               kFour, offsets[head]);
  }
}

// Writes the highest of these heads' guesses for each token of a page.
template <int kHeads>
HWY_INLINE void scan_page(const ScanArgs& args, int first_head, int64_t page,
                          const ScanTables* tables, float* best) {
  float offsets[kHeads][kBlocksPerPage];
  find_offsets<kHeads>(args, first_head, args.sketches[page], tables, offsets);
  const auto low_bits = hn::Set(kSignBytes, 15);
  const int64_t size = args.layout.head_dim;
  const auto* ahead =
      reinterpret_cast<const std::byte*>(args.sketches[page + ScanArgs::kPagesAhead]);
  for (int64_t token = 0; token < kPageTokens; token += kScanTokens) {
    // A pair of tokens' sums, the odd one's 256 times; and the odd one's alone.
    hn::Vec<SignHalves> pairs[kHeads], odd[kHeads];
    for (int head = 0; head < kHeads; ++head) pairs[head] = odd[head] = hn::Zero(kSignHalves);
    const uint8_t* signs = reinterpret_cast<const uint8_t*>(args.sketches[page]) + token;
    for (int64_t i = 0; i < size; i += 16, signs += int64_t{2} * kPageTokens) {
      hn::Vec<SignBytes> nibbles[4];
      for (int64_t half = 0; half < 2; ++half) {
        const auto bytes = hn::LoadU(kSignBytes, signs + half * kPageTokens);
        const auto shifted = hn::ShiftRight<4>(hn::BitCast(kSignHalves, bytes));
        nibbles[2 * half] = bytes & low_bits;
        nibbles[2 * half + 1] = hn::BitCast(kSignBytes, shifted) & low_bits;
      }
      // In all, this fetches the bytes that the later scan reads: 21 for each 16 of the signs.
      for (int64_t line = 0; line < kLinesAhead; ++line)
        __builtin_prefetch(ahead + line * kCacheLineBytes);
      ahead += kScanTokens * 21 / 8;
      for (int head = 0; head < kHeads; ++head) {
        const auto entry = [&](int j) HWY_ATTR {
          return hn::TableLookupBytes(hn::LoadDup128(kSignBytes, tables[head].entries[j] + i),
                                      nibbles[j]);
        };
        const auto sum = hn::BitCast(kSignHalves, (entry(0) + entry(1)) + (entry(2) + entry(3)));
        pairs[head] = pairs[head] + sum;
        odd[head] = odd[head] + hn::ShiftRight<8>(sum);
      }
    }
    Vec highest[4];  // by token % 4
    for (int head = 0; head < kHeads; ++head) {
      const Vec factor = splat(tables[head].factor);
      const Vec offset = splat(offsets[head][token / kBlockTokens]);
      const hn::Vec<Words> both[] = {hn::BitCast(kWords, pairs[head] - hn::ShiftLeft<8>(odd[head])),
                                     hn::BitCast(kWords, odd[head])};
      for (int part = 0; part < 4; ++part) {
        const auto sum = part < 2 ? both[part % 2] & hn::Set(kWords, 0xFFFF)
                                  : hn::ShiftRight<16>(both[part % 2]);
        const Vec own = hn::MulAdd(hn::ConvertTo(kFloats, hn::BitCast(kInts, sum)), factor, offset);
        highest[part] = head == 0 ? own : hn::Max(highest[part], own);
      }
    }
    hn::StoreInterleaved4(highest[0], highest[1], highest[2], highest[3], kFloats, best + token);
  }
}

template <int kHeads>
HWY_NOINLINE void scan_heads(const ScanArgs& args, int first_head) {
  ScanTables tables[kHeads];
  for (int head = 0; head < kHeads; ++head) make_scan_tables(args, first_head + head, tables[head]);
  for (int64_t page = 0; page < args.num_pages; ++page) {
    float* best = args.guesses + page * kPageTokens;
    float own[kPageTokens];
    scan_page<kHeads>(args, first_head, page, tables, first_head == 0 ? best : own);
    for (int64_t i = 0; first_head > 0 && i < kPageTokens; i += kLanes)
      store(hn::Max(load(best + i), load(own + i)), best + i);
  }
}

inline void scan_sketch(const ScanArgs& args) {
  for (int first = 0; first < args.num_heads; first += kMostScanHeads) {
    boost::mp11::mp_with_index<kMostScanHeads>(
        std::min(args.num_heads - first, kMostScanHeads) - 1,
        [&](auto index) HWY_ATTR { scan_heads<decltype(index)::value + 1>(args, first); });
  }
}

inline void fold_highest(const float* values, int64_t count, int64_t width, float* highest) {
  constexpr int64_t kVectors = 4;
  for (int64_t column = 0; column < width; column += kVectors * kLanes) {
    Vec most[kVectors];
    for (Vec& each : most) each = splat(-INFINITY);
    for (int64_t at = column; at < count; at += width) {
      for (int64_t i = 0; i < kVectors; ++i)
        most[i] = hn::Max(most[i], load(values + at + i * kLanes));
    }
    for (int64_t i = 0; i < kVectors; ++i) store(most[i], highest + column + i * kLanes);
  }
}

// By bisection, on scores as ordered integers.
inline float find_threshold(const float* values, int64_t count, int64_t wanted) {
  RankedCandidate low = rank_candidate(-INFINITY, 0) >> 32;
  RankedCandidate high = rank_candidate(INFINITY, 0) >> 32;
  while (low < high) {
    const RankedCandidate middle = (low + high + 1) / 2;
    const Vec least = splat(score_of(middle << 32));
    int64_t reached = 0;
    for (int64_t i = 0; i < count; i += kLanes)
      reached += static_cast<int64_t>(hn::CountTrue(kFloats, hn::Ge(load(values + i), least)));
    if (reached >= wanted) low = middle;
    if (reached <= wanted) high = reached == wanted ? middle : middle - 1;
  }
  return score_of(low << 32);
}

// Rounds to nearest, and returns what it stored. NaN may not stay NaN.
HWY_INLINE Vec store_bf16(Vec value, Bf16* to) {
  const auto bits = hn::BitCast(kWords, value);
  const auto to_even = (hn::ShiftRight<16>(bits) & hn::Set(kWords, 1)) + hn::Set(kWords, 0x7FFF);
  const auto rounded = hn::ShiftRight<16>(bits + to_even);
  const hn::Rebind<uint16_t, Floats> narrow;
  hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(kInts, rounded)), narrow, &to->bits);
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(rounded));
}

// Takes the means out of `rows`, and divides them by the ranges.
HWY_INLINE void sketch_channels(const SketchLayout& layout, bool of_value, float* rows,
                                Bf16* sketch) {
  const int64_t size = layout.head_dim;
  const int block = of_value ? kPageTokens : kBlockTokens;
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec distances = splat(0);
    Vec farthest = splat(SketchLayout::kLeastScale);
    for (int first = 0; first < kPageTokens; first += block) {
      Vec sum = splat(0);
      for (int token = first; token < first + block; ++token)
        sum = sum + load(rows + token * size + i);
      const Vec mean = store_bf16(sum / splat(static_cast<float>(block)),
                                  sketch + layout.means(first, of_value) + i);
      for (int token = first; token < first + block; ++token) {
        const Vec distance = load(rows + token * size + i) - mean;
        store(distance, rows + token * size + i);
        distances = distances + hn::Abs(distance);
        farthest = hn::Max(hn::Abs(distance), farthest);
      }
    }
    if (!of_value) store_bf16(distances / splat(kPageTokens), sketch + layout.key_spreads() + i);
    const Vec range = store_bf16(farthest, sketch + layout.ranges(of_value) + i);
    for (int token = 0; token < kPageTokens; ++token)
      store(load(rows + token * size + i) / range, rows + token * size + i);
  }
}

inline void sketch_half(const SketchLayout& layout, bool of_value, float* rows, Bf16* sketch) {
  sketch_channels(layout, of_value, rows, sketch);
  const int64_t half = layout.head_dim / 2;
  for (int token = 0; token < kPageTokens; ++token, rows += layout.head_dim) {
    Vec farthest = splat(SketchLayout::kLeastScale);
    for (int64_t first = 0; first < layout.head_dim; first += 16) {
      uint64_t signs = 0;
      for (int64_t i = 0; i < 16; i += kLanes) {
        const Vec own = load(rows + first + i);
        farthest = hn::Max(hn::Abs(own), farthest);
        uint64_t bits = 0;
        hn::StoreMaskBits(kFloats, own > splat(0), reinterpret_cast<uint8_t*>(&bits));
        signs |= bits << i;
      }
      if (of_value) continue;
      uint8_t* bytes = reinterpret_cast<uint8_t*>(sketch) + first / 8 * kPageTokens + token;
      bytes[0] = static_cast<uint8_t>(signs);
      bytes[kPageTokens] = static_cast<uint8_t>(signs >> 8);
    }
    const Vec step = splat(to_float(sketch[layout.step(token, of_value)] =
                                        to_bf16(max_of(farthest) / SketchLayout::kMostSteps)));
    const auto code_at = [&](int64_t i) HWY_ATTR {
      const Vec steps = hn::Max(hn::Floor(load(rows + i) / step), splat(-SketchLayout::kHalfCodes));
      return hn::Min(steps, splat(SketchLayout::kHalfCodes - 1)) + splat(SketchLayout::kHalfCodes);
    };
    const hn::Rebind<uint8_t, Floats> narrow;
    auto* codes = reinterpret_cast<uint8_t*>(sketch + layout.codes(token, of_value));
    for (int64_t i = 0; i < half; i += kLanes) {
      const Vec both = hn::MulAdd(code_at(half + i), splat(16), code_at(i));
      hn::StoreU(hn::DemoteTo(narrow, hn::NearestInt(both)), narrow, codes + i);
    }
  }
}

inline void expand_row(const SketchLayout& layout, const Bf16* sketch, int token, bool of_value,
                       float* to) {
  const Bf16* means = sketch + layout.means(token, of_value);
  const Bf16* ranges = sketch + layout.ranges(of_value);
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const Vec step = splat(to_float(sketch[layout.step(token, of_value)]));
  const int64_t half = layout.head_dim / 2;
  const auto expand = [&](hn::Vec<Ints> code, int64_t at) HWY_ATTR {
    const Vec steps = hn::ConvertTo(kFloats, code) + splat(SketchLayout::steps_of(0));
    store(hn::MulAdd(load(ranges + at) * step, steps, load(means + at)), to + at);
  };
  for (int64_t i = 0; i < half; i += kLanes) {
    const auto both = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes + i));
    expand(both & hn::Set(kInts, 15), i);
    expand(hn::ShiftRight<4>(both), half + i);
  }
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
