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

// One query head's guess for a token is offsets[its block] + factor * (its sum of entries).
struct ScanTables {
  // The table of channels 16m + 4j to 16m + 4j + 3 starts at entries[j][16m].
  alignas(64) uint8_t entries[4][kMostScannedChannels];
  float offsets[SketchLayout::kBlocks];
  float factor;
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
  const Bf16* spreads = args.sketch + layout.key_spreads();
  Vec largest = splat(SketchLayout::kLeastScale);
  Vec of_means[SketchLayout::kBlocks];
  for (Vec& sum : of_means) sum = splat(0);
  for (int64_t i = 0; i < layout.head_dim; i += kLanes) {
    largest = hn::Max(largest, hn::Abs(load(query + i) * load(spreads + i)));
    for (int64_t block = 0; block < SketchLayout::kBlocks; ++block) {
      const Bf16* means = args.sketch + layout.key_means() + block * layout.head_dim;
      of_means[block] = hn::MulAdd(load(query + i), load(means + i), of_means[block]);
    }
  }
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
  for (int block = 0; block < SketchLayout::kBlocks; ++block) {
    tables.offsets[block] =
        args.scale * sum_of(hn::NegMulAdd(sizes, splat(unit), of_means[block])) - args.lse[head];
  }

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

// Raises `best`, which for each vector of tokens is [token % 4][token / 4], to these heads'
// guesses.
template <int kHeads>
HWY_INLINE void scan_heads(const ScanArgs& args, int first_head, float* best, Prefetcher& ahead) {
  ScanTables tables[kHeads];
  for (int head = 0; head < kHeads; ++head) make_scan_tables(args, first_head + head, tables[head]);
  const auto low_bits = hn::Set(kSignBytes, 15);
  Prefetcher prefetcher = ahead;
  for (int64_t token = 0; token < kPageTokens; token += kScanTokens) {
    // A pair of tokens' sums, the odd one's 256 times; and the odd one's alone.
    hn::Vec<SignHalves> pairs[kHeads], odd[kHeads];
    for (int head = 0; head < kHeads; ++head) pairs[head] = odd[head] = hn::Zero(kSignHalves);
    const uint8_t* signs = reinterpret_cast<const uint8_t*>(args.sketch) + token;
    for (int64_t i = 0; i < args.layout.head_dim; i += 16, signs += int64_t{2} * kPageTokens) {
      hn::Vec<SignBytes> nibbles[4];
      for (int64_t half = 0; half < 2; ++half) {
        const auto bytes = hn::LoadU(kSignBytes, signs + half * kPageTokens);
        const auto shifted = hn::ShiftRight<4>(hn::BitCast(kSignHalves, bytes));
        nibbles[2 * half] = bytes & low_bits;
        nibbles[2 * half + 1] = hn::BitCast(kSignBytes, shifted) & low_bits;
        prefetcher.step();
      }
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
    for (int64_t part = 0; part < 4; ++part) {
      Vec highest = first_head == 0 ? splat(-INFINITY) : load(best + token + part * kLanes);
      for (int head = 0; head < kHeads; ++head) {
        const auto both = hn::BitCast(
            kWords, part % 2 == 0 ? pairs[head] - hn::ShiftLeft<8>(odd[head]) : odd[head]);
        const auto own = part < 2 ? both & hn::Set(kWords, 0xFFFF) : hn::ShiftRight<16>(both);
        highest = hn::Max(
            highest,
            hn::MulAdd(hn::ConvertTo(kFloats, hn::BitCast(kInts, own)), splat(tables[head].factor),
                       splat(tables[head].offsets[token / SketchLayout::kBlockTokens])));
      }
      store(highest, best + token + part * kLanes);
    }
  }
  ahead = prefetcher;
}

inline void scan_sketch(const ScanArgs& args) {
  // The first pass over the signs fetches all that the next scan reads, twice over at most.
  const int64_t num_steps = kPageTokens / kScanTokens * args.layout.head_dim / 8;
  const int64_t bytes = args.layout.value_means() * int64_t{sizeof(Bf16)};
  Prefetcher ahead{args.next, std::min(bytes / num_steps, kCacheLineBytes)};
  for (int64_t at = ahead.stride * num_steps; at < bytes; at += kCacheLineBytes)
    __builtin_prefetch(reinterpret_cast<const std::byte*>(args.next) + at);
  for (int first = 0; first < args.num_heads; first += kMostScanHeads) {
    boost::mp11::mp_with_index<kMostScanHeads>(
        std::min(args.num_heads - first, kMostScanHeads) - 1, [&](auto index) HWY_ATTR {
          scan_heads<decltype(index)::value + 1>(args, first, args.guesses, ahead);
        });
    ahead = {args.sketch, 0};
  }
  for (float* at = args.guesses; at < args.guesses + kPageTokens; at += kScanTokens) {
    const Vec parts[] = {load(at), load(at + kLanes), load(at + 2 * kLanes), load(at + 3 * kLanes)};
    hn::StoreInterleaved4(parts[0], parts[1], parts[2], parts[3], kFloats, at);
  }
}

inline void fold_highest(const float* values, int64_t count, int64_t width, float* highest) {
  std::fill_n(highest, width, -INFINITY);
  for (int64_t first = 0; first < count; first += width) {
    for (int64_t i = 0; i < std::min(width, count - first); i += kLanes)
      store(hn::Max(load(highest + i), load(values + first + i)), highest + i);
  }
}

inline void expand_row(const SketchLayout& layout, const Bf16* sketch, int token, bool of_value,
                       Bf16* to) {
  const Bf16* means = sketch + layout.means(token, of_value);
  const Bf16* spreads = sketch + layout.spreads(of_value);
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const Vec step = splat(to_float(sketch[layout.step(token, of_value)]));
  const int64_t half = layout.head_dim / 2;
  const auto expand = [&](hn::Vec<Ints> code, int64_t at) HWY_ATTR {
    const Vec steps = hn::ConvertTo(kFloats, code) + splat(SketchLayout::steps_of(0));
    const auto bits =
        hn::BitCast(kWords, hn::MulAdd(load(spreads + at) * step, steps, load(means + at)));
    const auto to_even = (hn::ShiftRight<16>(bits) & hn::Set(kWords, 1)) + hn::Set(kWords, 0x7FFF);
    const hn::Rebind<uint16_t, Floats> narrow;
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(kInts, hn::ShiftRight<16>(bits + to_even))), narrow,
               &to[at].bits);
  };
  for (int64_t i = 0; i < half; i += kLanes) {
    const auto both = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes + i));
    expand(both & hn::Set(kInts, 15), i);
    expand(hn::ShiftRight<4>(both), half + i);
  }
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
