// Tiled attention's loops, beside its matrix products. Included by simd.cpp once for each
// instruction set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

// Block b of four lanes holds four words of row 4b. Loading them there saves the slow shuffles.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const uint16_t* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint16_t, Tag>(), from));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, from + hn::MaxLanes(half) * stride, stride),
                       load_blocks(half, from, stride));
  }
}

template <bool kWidens>
HWY_INLINE float* store_words(hn::Vec<Words> words, float* to, int64_t stride) {
  if constexpr (kWidens) {
    store(half_of<0>(words), to);
    store(half_of<1>(words), to + stride);
    return to + 2 * stride;
  } else {
    store(hn::BitCast(kFloats, words), to);
    return to + stride;
  }
}

template <bool kWidens, int64_t kStride>
HWY_NOINLINE void transpose_words(const TransposeArgs& given, Prefetcher& given_ahead) {
  const TransposeArgs args = given;  // copies that the stores cannot alias
  Prefetcher ahead = given_ahead;
  const int64_t stride = kStride > 0 ? kStride : 2 * args.from_stride;
  for (int64_t row = 0; row < args.num_rows; row += kLanes) {
    const uint16_t* from = static_cast<const uint16_t*>(args.from) + row * stride;
    float* to = args.to + row;
    for (int64_t word = 0; word < args.num_words; word += 4, from += 8) {
      hn::Vec<Words> rows[4];
      for (int i = 0; i < 4; ++i) rows[i] = load_blocks(kWords, from + i * stride, stride);
      for (int line = 0; line < kLanes / 4; ++line) ahead.step();
      const auto& [a, b, c, d] = rows;
      for (const auto& [even, odd] :
           {std::pair(hn::InterleaveLower(kWords, a, c), hn::InterleaveLower(kWords, b, d)),
            std::pair(hn::InterleaveUpper(kWords, a, c), hn::InterleaveUpper(kWords, b, d))}) {
        to = store_words<kWidens>(hn::InterleaveLower(kWords, even, odd), to, args.to_stride);
        to = store_words<kWidens>(hn::InterleaveUpper(kWords, even, odd), to, args.to_stride);
      }
    }
  }
  given_ahead = ahead;
}

inline void transpose(const TransposeArgs& args, Prefetcher& ahead) {
  with_size(2 * args.from_stride, [&](auto stride) {
    (args.widens ? transpose_words<true, stride> : transpose_words<false, stride>)(args, ahead);
  });
}

inline void widen_values(const Bf16* rows, int64_t count, int64_t size, float* to, int64_t stride,
                         Prefetcher& given) {
  Prefetcher ahead = given;
  for (int64_t row = 0; row < count; ++row, rows += size, to += stride) {
    for (int64_t at = 0; at < size; at += kSizeMultiple) {
      for (int64_t i = 0; i < kSizeMultiple; i += 2 * kLanes)
        store_words<true>(load_words(rows + at + i), to + at + i, kLanes);
      ahead.step();
    }
  }
  given = ahead;
}

HWY_INLINE void store_pairs(hn::Vec<Words> low, hn::Vec<Words> high, float* to) {
  const auto upper = hn::Set(kWords, 0xFFFF0000U);
  store(hn::BitCast(kFloats, hn::Or(hn::AndNot(upper, low), hn::ShiftLeft<16>(high))), to);
  store(hn::BitCast(kFloats, hn::Or(hn::ShiftRight<16>(low), hn::And(upper, high))), to + kLanes);
}

inline void pair_values(const Bf16* rows, int64_t count, int64_t size, float* to, int64_t stride,
                        Prefetcher& given) {
  Prefetcher ahead = given;
  for (; count >= 2; count -= 2, rows += 2 * size, to += stride) {
    for (int64_t at = 0; at < size; at += kSizeMultiple) {
      for (int64_t i = 0; i < kSizeMultiple; i += 2 * kLanes)
        store_pairs(load_words(rows + at + i), load_words(rows + size + at + i), to + at + i);
      ahead.step();
      ahead.step();
    }
  }
  for (int64_t at = 0; count == 1 && at < size; at += 2 * kLanes)
    store_pairs(load_words(rows + at), hn::Zero(kWords), to + at);
  given = ahead;
}

inline void round_to_pairs(const float* values, int64_t count, float scale, float* words) {
  const hn::Repartition<uint16_t, Floats> halves;
  const auto rounded = [&](const float* from) HWY_ATTR {
    const Vec value = hn::Mul(load(from), splat(scale));
    const auto bits = hn::BitCast(kWords, value);
    const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
    const auto raised = hn::Add(hn::Add(bits, hn::Set(kWords, 0x7FFFU)), is_odd);
    return hn::BitCast(
        halves, hn::IfThenElse(hn::Eq(value, value), hn::BitCast(kFloats, raised), splat(NAN)));
  };
  for (int64_t at = 0; at < count; at += 2 * kLanes) {
    store(hn::BitCast(kFloats,
                      hn::ConcatOdd(halves, rounded(values + at + kLanes), rounded(values + at))),
          words + at / 2);
  }
}

inline void add_to_rows(const float* addends, int64_t size, float* rows, int64_t num_rows,
                        int64_t stride) {
  for (; num_rows > 0; --num_rows, rows += stride) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(hn::Add(load(rows + i), load(addends + i)), rows + i);
  }
}

// A row's highest logit seldom rises after its first tiles.
HWY_NOINLINE void raise_highest(const SoftmaxTileArgs& args, int64_t row, float highest) {
  const Vec shrink = exp2(splat(std::exchange(args.highest[row], highest) - highest));
  float* sums = args.sums + row * kMostLanes;
  store(hn::Mul(load(sums), shrink), sums);
  float* output = args.output + row * args.head_dim;
  for (int64_t i = 0; i < args.head_dim; i += kLanes)
    store(hn::Mul(load(output + i), shrink), output + i);
}

template <bool kToPairs>
HWY_INLINE void weigh_tile(const SoftmaxTileArgs args) {
  const hn::Repartition<uint16_t, Floats> halves;
  const auto rounded = [halves](Vec value) HWY_ATTR {
    return hn::BitCast(halves, hn::Add(hn::BitCast(kWords, value), hn::Set(kWords, 0x8000U)));
  };
  for (int64_t row = 0; row < args.num_rows; ++row) {
    float* line = args.logits + row * args.stride;
    const Vec highest = splat(args.highest[row]);
    Vec sum = load(args.sums + row * kMostLanes);
    for (int64_t at = 0; at < kTileTokens; at += 2 * kLanes) {
      const Vec first = exp2<kToPairs>(hn::Sub(load(line + at), highest));
      const Vec second = exp2<kToPairs>(hn::Sub(load(line + at + kLanes), highest));
      sum = hn::Add(sum, hn::Add(first, second));
      if constexpr (kToPairs) {
        store(hn::BitCast(kFloats, hn::ConcatOdd(halves, rounded(second), rounded(first))),
              line + at / 2);
      } else {
        store(first, line + at);
        store(second, line + at + kLanes);
      }
    }
    store(sum, args.sums + row * kMostLanes);
  }
}

inline void softmax_tile(const SoftmaxTileArgs& args) {
  for (int64_t row = 0; row < args.num_rows; ++row) {
    const float* line = args.logits + row * args.stride;
    Vec high = load(line);
    for (int64_t at = kLanes; at < kTileTokens; at += kLanes) high = hn::Max(high, load(line + at));
    if (!hn::AllFalse(kFloats, hn::Gt(high, splat(args.highest[row]))))
      raise_highest(args, row, max_of(high));
  }
  args.to_pairs ? weigh_tile<true>(args) : weigh_tile<false>(args);
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
