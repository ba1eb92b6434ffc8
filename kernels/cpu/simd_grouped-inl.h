// Keys against several queries that share each vector. A key is so short that `dot` spends a third
// of its time adding up lanes. Here a query has only `kShare` lanes, two or four, and the key is
// repeated across the vector. Included by simd.cpp once for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

template <int64_t kShare>
void pack_grouped(const float* row, int64_t size, DType /*type*/, float* packed) {
  for (int64_t block = 0; block < size; block += 2 * kShare, packed += 2 * kLanes) {
    for (int64_t i = 0; i < kShare; ++i) {
      packed[i] = row[block + 2 * i];
      packed[kLanes + i] = row[block + 2 * i + 1];
    }
  }
}

// Stores each block of four lanes, `stride` apart.
template <typename Tag>
HWY_INLINE void store_blocks(Tag /*tag*/, hn::Vec<Tag> value, float* to, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    hn::StoreU(value, kFour, to);
  } else {
    const hn::Half<Tag> half;
    store_blocks(half, hn::LowerHalf(half, value), to, stride);
    store_blocks(half, hn::UpperHalf(half, value), to + hn::MaxLanes(half) / 4 * stride, stride);
  }
}

// Adds up each query's lanes, and stores its four sums in its line.
template <int64_t kShare>
HWY_INLINE void store_sums(const Vec (&sums)[kRuns], float* to, int64_t stride) {
  const auto& [a, b, c, d] = sums;
  if constexpr (kShare == 4) {
    store_blocks(kFloats, block_sums_of(a, b, c, d), to, stride);
  } else {
    store_blocks(
        kFloats,
        interleaved_sums(hn::InterleaveLower(kFloats, a, c), hn::InterleaveLower(kFloats, b, d)),
        to, 2 * stride);
    store_blocks(
        kFloats,
        interleaved_sums(hn::InterleaveUpper(kFloats, a, c), hn::InterleaveUpper(kFloats, b, d)),
        to + stride, 2 * stride);
  }
}

// 2 * kShare elements, repeated across a vector.
template <int64_t kShare>
HWY_INLINE hn::Vec<Words> load_repeated(const Bf16* from) {
  if constexpr (kShare == 4) {
    return hn::LoadDup128(kWords, reinterpret_cast<const uint32_t*>(from));
  } else {
    double bits = 0;
    std::memcpy(&bits, from, sizeof bits);
    return hn::BitCast(kWords, hn::Set(hn::Repartition<double, Floats>(), bits));
  }
}

// Adds one half of the elements from `at` on.
template <int64_t kShare, int kHalf, int kGroups>
HWY_INLINE void dot_groups_half(const float* groups, int64_t size, const Bf16* const* keys,
                                int64_t at, Vec (&sums)[kGroups][kRuns]) {
  Vec queries[kGroups];
  for (int i = 0; i < kGroups; ++i) {
    queries[i] = load(groups + (i * size + at) * (kLanes / kShare) + kHalf * kLanes);
    pin(queries[i]);
  }
  for (int run = 0; run < kRuns; ++run) {
    const Vec elements = half_of<kHalf>(load_repeated<kShare>(keys[run] + at));
    for (int i = 0; i < kGroups; ++i) {
      sums[i][run] = hn::MulAdd(elements, queries[i], sums[i][run]);
      pin(sums[i][run]);
    }
  }
}

// Up to kTileSteps keys of each run, against the groups from `first_group` on.
template <int64_t kShare, int kGroups, int64_t kSize>
HWY_NOINLINE void dot_groups(const DotArgs& args, int64_t first_group, int64_t first_step) {
  constexpr int64_t kGroupSize = kLanes / kShare;
  const int64_t size = kSize > 0 ? kSize : args.size, stride = args.output_stride;
  const float* groups = args.inputs + first_group * kGroupSize * size;
  float* output = args.output + first_group * kGroupSize * stride + first_step * kRuns;
  const Bf16* keys[kRuns];
  for (int run = 0; run < kRuns; ++run)
    keys[run] = static_cast<const Bf16*>(args.runs[run]) + first_step * size;
  for (int64_t left = std::min(kTileSteps, args.steps - first_step); left > 0; --left) {
    Vec sums[kGroups][kRuns];
    for (auto& each : sums) {
      for (Vec& sum : each) sum = splat(0);
    }
    HWY_UNROLL(16)
    for (int64_t at = 0; at < size; at += 2 * kShare) {
      dot_groups_half<kShare, 0>(groups, size, keys, at, sums);
      for (const Bf16*& key : keys) key = afresh(key);
      dot_groups_half<kShare, 1>(groups, size, keys, at, sums);
    }
    for (int i = 0; i < kGroups; ++i)
      store_sums<kShare>(sums[i], output + i * kGroupSize * stride, stride);
    for (const Bf16*& key : keys) key += size;
    output += kRuns;
  }
}

template <int64_t kShare>
void dot_grouped(const DotArgs& args) {
  const int64_t num_groups = ceil_div(args.num_inputs, kLanes / kShare);
  with_size(args.size, [&](auto size) {
    for (int64_t step = 0; step < args.steps; step += kTileSteps) {
      int64_t group = 0;
      for (; group < in_threes(num_groups); group += 3)
        dot_groups<kShare, 3, size>(args, group, step);
      for (; num_groups - group >= 2; group += 2) dot_groups<kShare, 2, size>(args, group, step);
      if (group < num_groups) dot_groups<kShare, 1, size>(args, group, step);
    }
  });
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
