// MatrixKernels in f32. Included by simd.cpp once for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

// How many of `count` rows go three at a time, which with kRuns makes the twelve accumulators that
// AVX2's registers hold. The rest go in twos, since a pass for a single row is inefficient.
constexpr int64_t in_threes(int64_t count) { return count - (count % 3 == 1 ? 4 : count % 3); }

inline void pack_input(const float* row, int64_t size, DType type, float* packed) {
  if (type == DType::fp8) return pack_for_fp8(row, size, packed);
  if (type == DType::mxfp4) return pack_for_fp4(row, size, packed);
  if (type != DType::bf16) {
    std::copy_n(row, size, packed);
    return;
  }
  for (int64_t block = 0; block < size; block += 2 * kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) {
      packed[block + i] = row[block + 2 * i];
      packed[block + kLanes + i] = row[block + 2 * i + 1];
    }
  }
}

template <int kHalf, int kInputs, typename T>
HWY_INLINE void dot_half(const float* inputs, int64_t size, const T* const* rows, int64_t at,
                         Vec (&sums)[kInputs][kRuns]) {
  if constexpr (kLanes == 16) {  // with the registers to hold all the rows' elements
    Vec elements[kRuns];
    for (int run = 0; run < kRuns; ++run) elements[run] = load_half<kHalf>(rows[run] + at);
    for (int i = 0; i < kInputs; ++i) {
      const Vec input = load(inputs + i * size + at + kHalf * kLanes);
      for (int run = 0; run < kRuns; ++run)
        sums[i][run] = hn::MulAdd(elements[run], input, sums[i][run]);
    }
    return;
  }
  for (int run = 0; run < kRuns; ++run) {
    const Vec elements = load_half<kHalf>(rows[run] + at);
    for (int i = 0; i < kInputs; ++i) {
      const Vec input = load(inputs + i * size + at + kHalf * kLanes);
      sums[i][run] = hn::MulAdd(elements, input, sums[i][run]);
    }
  }
}

// Of one int8 row of each run.
HWY_INLINE Four scales_of(const int8_t* const* rows, int64_t size) {
  uint32_t tails[kRuns];
  for (int run = 0; run < kRuns; ++run)
    std::memcpy(&tails[run], rows[run] + size, sizeof(Int8Tail));
  static_assert(offsetof(Int8Tail, scale) == 0 && std::endian::native == std::endian::little);
  return hn::BitCast(kFour, hn::ShiftLeft<16>(hn::LoadU(hn::Full128<uint32_t>(), tails)));
}

// One row of each run against the inputs from `first_input` on.
template <int kInputs, typename T>
HWY_INLINE void dot_step(const DotArgs& args, int64_t first_input, int64_t step) {
  const int64_t size = args.size;
  const T* rows[kRuns];
  Vec sums[kInputs][kRuns];
  for (int run = 0; run < kRuns; ++run) {
    rows[run] = static_cast<const T*>(args.runs[run]) + step * row_stride<T>(size);
    for (int i = 0; i < kInputs; ++i) sums[i][run] = splat(0);
  }
  const float* inputs = args.inputs + first_input * size;

  int64_t at = 0;
  do {
    dot_half<0>(inputs, size, rows, at, sums);
    dot_half<1>(inputs, size, rows, at, sums);

    at += 2 * kLanes;
  } while (at < size);
  Four scales = hn::Zero(kFour);
  if constexpr (std::is_same_v<T, int8_t>) scales = scales_of(rows, size);
  for (int i = 0; i < kInputs; ++i) {
    Four products = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    if constexpr (std::is_same_v<T, int8_t>) products = hn::Mul(products, scales);
    hn::StoreU(products, kFour,
               args.output + (first_input + i) * args.output_stride + step * kRuns);
  }
}

template <typename T>
HWY_NOINLINE void dot_rows(const DotArgs& given) {
  const DotArgs args = given;  // a copy that the stores cannot alias
  for (int64_t step = 0; step < args.steps; ++step) {
    int64_t input = 0;
    for (; input < in_threes(args.num_inputs); input += 3) dot_step<3, T>(args, input, step);
    for (; args.num_inputs - input >= 2; input += 2) dot_step<2, T>(args, input, step);
    if (input < args.num_inputs) dot_step<1, T>(args, input, step);
  }
}

inline void dot(const DotArgs& args) {
  if (args.type == DType::bf16) dot_rows<Bf16>(args);
  if (args.type == DType::f16) dot_rows<F16>(args);
  if (args.type == DType::f32) dot_rows<float>(args);
  if (args.type == DType::int8) dot_rows<Int8>(args);
  if (args.type == DType::fp8) dot_fp8(args);
  if (args.type == DType::mxfp4) dot_fp4(args);
}

template <int kInputs, typename T>
HWY_NOINLINE void dot_block_of(const DotBlockArgs& given, Prefetcher& given_ahead) {
  const DotBlockArgs args = given;  // copies that the stores cannot alias
  Prefetcher ahead = given_ahead;
  for (int64_t first = 0; first < kDotBlockOutputs; first += kRuns) {
    const T* rows[kRuns];
    Vec sums[kInputs][kRuns];
    for (int run = 0; run < kRuns; ++run) {
      rows[run] = static_cast<const T*>(args.rows) + (first + run) * args.size;
      for (int i = 0; i < kInputs; ++i) sums[i][run] = splat(0);
    }
    int64_t at = 0;
    do {
      dot_half<0>(args.inputs, args.size, rows, at, sums);
      dot_half<1>(args.inputs, args.size, rows, at, sums);
      for (int run = 0; run < kRuns; ++run) ahead.step();
      at += 2 * kLanes;
    } while (at < args.size);
    for (int i = 0; i < kInputs; ++i) {
      hn::StoreU(sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]), kFour,
                 args.output + i * args.output_stride + first);
    }
  }
  given_ahead = ahead;
}

#if HWY_MAX_BYTES == 64
inline void dot_block(const DotBlockArgs& args, Prefetcher& ahead) {
  boost::mp11::mp_with_index<kBlockRows>(args.num_inputs - 1, [&](auto last) {
    if (args.type == DType::bf16) dot_block_of<last + 1, Bf16>(args, ahead);
    if (args.type == DType::f16) dot_block_of<last + 1, F16>(args, ahead);
    if (args.type == DType::f32) dot_block_of<last + 1, float>(args, ahead);
    if (args.type == DType::int8) dot_block_of<last + 1, Int8>(args, ahead);
  });
}
#else
constexpr std::nullptr_t dot_block = nullptr;  // NOLINT(readability-identifier-naming)
#endif

template <typename T>
void widen(const T* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load(from + i), to + i);
  for (; i < count; ++i) to[i] = to_float(from[i]);
}

inline void to_words(DType type, const void* elements, int64_t count, float* words) {
  if (type == DType::bf16) widen(static_cast<const Bf16*>(elements), count, words);
  if (type == DType::f16) widen(static_cast<const F16*>(elements), count, words);
  if (type == DType::f32) widen(static_cast<const float*>(elements), count, words);
  if (type == DType::int8) widen(static_cast<const Int8*>(elements), count, words);
}

// With kBlockRows, these make the accumulators that the registers hold.
constexpr int64_t kBlockVectors = kLanes == 16 ? 4 : 2;

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_block_of(const ProductArgs& given, Prefetcher& given_ahead) {
  const ProductArgs args = given;  // copies that the stores cannot alias
  Prefetcher ahead = given_ahead;
  Vec sums[kRows][kVectors];
  float* c = args.c;
  for (int row = 0; row < kRows; ++row, c = afresh(c + args.c_stride)) {
    for (int v = 0; v < kVectors; ++v)
      sums[row][v] = args.accumulate ? load(c + v * kLanes) : splat(0);
  }
  const float* a = args.a;
  const float* b = args.b;
  do {
    Vec columns[kVectors];
    for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
    for (int row = 0; row < kRows; ++row) {
      const Vec element = splat(a[row * args.a_stride]);
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = hn::MulAdd(element, columns[v], sums[row][v]);
    }
    for (int i = 0; i < prefetches_per_word(kLanes); ++i) ahead.step();
    b += args.b_stride;
  } while (++a != args.a + args.depth);
  c = afresh(args.c);
  for (int row = 0; row < kRows; ++row, c = afresh(c + args.c_stride)) {
    for (int v = 0; v < kVectors; ++v) store(sums[row][v], c + v * kLanes);
  }
  given_ahead = ahead;
}

inline void multiply_block(const ProductArgs& args, Prefetcher& ahead) {
  boost::mp11::mp_with_index<kBlockRows * kBlockVectors>(
      (args.width / kLanes - 1) * kBlockRows + args.num_rows - 1, [&](auto shape) {
        multiply_block_of<shape % kBlockRows + 1, shape / kBlockRows + 1>(args, ahead);
      });
}

// value * sigmoid(x).
HWY_INLINE Vec times_sigmoid(Vec value, Vec x) {
  return hn::Div(value, hn::Add(splat(1), exp(hn::Min(hn::Neg(x), splat(80)))));
}

inline void gate(float* gates, const float* ups, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec x = load(gates + i);
    store(times_sigmoid(hn::Mul(x, load(ups + i)), x), gates + i);
  }
}

inline void apply_gates(Activation activation, const float* gates, int64_t count, float* values) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Vec x = load(gates + i), value = load(values + i);
    if (activation == Activation::gelu) {
      value = hn::Mul(value, x);
      x = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(kGeluCubic), splat(kGeluLinear)));
    }
    store(times_sigmoid(value, x), values + i);
  }
  for (; i < count; ++i) values[i] *= activate(activation, gates[i]);
}

inline void pair_rows(float* rows, int64_t num_pairs, int64_t width) {
  const auto half = hn::Set(kWords, 0x8000U);  // adding it rounds to nearest
  for (int64_t pair = 0; pair < num_pairs; ++pair) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const float* both = rows + 2 * pair * width + i;
      const auto low = hn::ShiftRight<16>(hn::Add(hn::BitCast(kWords, load(both)), half));
      const auto high = hn::And(hn::Add(hn::BitCast(kWords, load(both + width)), half),
                                hn::Set(kWords, 0xFFFF0000U));
      store(hn::BitCast(kFloats, hn::Or(low, high)), rows + pair * width + i);
    }
  }
}

inline double burn(int64_t rounds) {
  constexpr int kChains = 12;
  volatile float opaque = 0.5F;  // keeps the compiler from knowing or dropping the result
  const Vec factor = splat(opaque);
  Vec chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque + static_cast<float>(i));
  for (int64_t round = 0; round < rounds; ++round) {
    for (Vec& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  for (const Vec& chain : chains) opaque = sum_of(chain);
  return 2.0 * kChains * kLanes * static_cast<double>(rounds);
}

inline float read(const float* data, int64_t count, int64_t streams) {
  constexpr int64_t kStep = 4 * kLanes;
  const int64_t length = count / streams;
  Vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  for (int64_t at = 0; at < length; at += kStep) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const float* from = data + stream * length + at;

      for (int v = 0; v < 4; ++v) sums[v] = hn::Add(sums[v], load(from + v * kLanes));
    }
  }
  return sum_of(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
