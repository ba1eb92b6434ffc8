// Attention's loops, beside its matrix products. Included by simd.cpp once for each instruction
// set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

inline float softmax_line(const float* logits, int64_t count, RunningSoftmax& softmax,
                          float* weights) {
  Vec highs[4] = {splat(softmax.highest), splat(softmax.highest), splat(softmax.highest),
                  splat(softmax.highest)};
  for (int64_t at = 0; at < count; at += 4 * kLanes) {
    for (int v = 0; v < 4; ++v) highs[v] = hn::Max(highs[v], load(logits + at + v * kLanes));
  }
  const float highest = max_of(hn::Max(hn::Max(highs[0], highs[1]), hn::Max(highs[2], highs[3])));
  Vec sum = splat(0);
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weight = exp(hn::Sub(load(logits + at), splat(highest)));
    store(weight, weights + at);
    sum = hn::Add(sum, weight);
  }
  const float shrink = hn::GetLane(exp(splat(softmax.highest - highest)));
  softmax = {highest, softmax.sum * shrink + sum_of(sum)};
  return shrink;
}

inline void split_runs(const float* line, int64_t steps, float* const* runs) {
  static_assert(kRuns == 4);
  int64_t step = 0;
  for (; step + kLanes <= steps; step += kLanes) {
    Vec parts[kRuns];
    hn::LoadInterleaved4(kFloats, line + step * kRuns, parts[0], parts[1], parts[2], parts[3]);
    for (int run = 0; run < kRuns; ++run) store(parts[run], runs[run] + step);
  }
  for (; step < steps; ++step) {
    for (int run = 0; run < kRuns; ++run) runs[run][step] = line[step * kRuns + run];
  }
}

// Keys and values are taken a few at a time, so that every pass but the first finds them in the L1
// cache.
constexpr int64_t kTileSteps = 8;

// Calls `work` with the size as a constant if it is a usual head size, and otherwise with 0. At
// those sizes the loops are so short that counting them takes a fifth of their time.
template <typename Work>
HWY_INLINE void with_size(int64_t size, Work work) {
  if (size == 64) return work(std::integral_constant<int64_t, 64>());
  if (size == 128) return work(std::integral_constant<int64_t, 128>());
  work(std::integral_constant<int64_t, 0>());
}

// `kRows` rows of weights, on 2 * kLoads vectors of each value from element `at` on.
template <typename T, int kRows, int kLoads>
HWY_INLINE void mix_block(const MixArgs& args, int64_t first_row, int64_t first_step, int64_t at) {
  const int64_t size = args.head_dim;
  float* sums = args.sums + first_row * size + at;
  Vec totals[kRows][2 * kLoads];
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < 2 * kLoads; ++v) totals[row][v] = load(sums + row * size + v * kLanes);
  }
  const float* weights = args.weights + first_row * kMixLine + first_step * kRuns;
  const float* const end = weights + std::min(kTileSteps, args.steps - first_step) * kRuns;
  int64_t offset = first_step * row_stride<T>(size) + at;
  do {
    for (int64_t run = 0; run < kRuns; ++run) {
      const T* value = reinterpret_cast<const T*>(args.runs[run]) + offset;
      for (int64_t v = 0; v < kLoads; ++v) {
        const Vec first = load_half<0>(value + v * 2 * kLanes);
        const Vec second = load_half<1>(value + v * 2 * kLanes);
        // The passes read a tile in bursts, which the hardware's prefetcher does not keep up with.
        if (v == 0) __builtin_prefetch(value + kTileSteps * row_stride<T>(size));
        weights = afresh(weights);  // AVX2 has no registers to keep them in
        for (int64_t row = 0; row < kRows; ++row) {
          const Vec weight = splat(weights[row * kMixLine + run]);
          totals[row][2 * v] = hn::MulAdd(weight, first, totals[row][2 * v]);
          totals[row][2 * v + 1] = hn::MulAdd(weight, second, totals[row][2 * v + 1]);
          pin(totals[row][2 * v]);
          pin(totals[row][2 * v + 1]);
        }
      }
    }
    offset += row_stride<T>(size);
    weights += kRuns;
  } while (weights != end);
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < 2 * kLoads; ++v) store(totals[row][v], sums + row * size + v * kLanes);
  }
}

template <typename T, int kRows>
HWY_NOINLINE void mix_rows(const MixArgs& given, int64_t row, int64_t step) {
  const MixArgs args = given;  // a copy that the stores cannot alias
  int64_t at = 0;
  if constexpr (kRows < 4 || kLanes > 8) {
    for (; at + 4 * kLanes <= args.head_dim; at += 4 * kLanes)
      mix_block<T, kRows, 2>(args, row, step, at);
  }
  for (; at < args.head_dim; at += 2 * kLanes) mix_block<T, kRows, 1>(args, row, step, at);
}

// Up to kTileSteps values of each run.
template <typename T>
HWY_INLINE void mix_steps(const MixArgs& args, int64_t step) {
  int64_t row = 0;
  for (; args.num_rows - row > 6; row += 4) mix_rows<T, 4>(args, row, step);
  constexpr std::array kForRest{mix_rows<T, 1>, mix_rows<T, 2>, mix_rows<T, 3>,
                                mix_rows<T, 4>, mix_rows<T, 5>, mix_rows<T, 6>};
  kForRest[args.num_rows - row - 1](args, row, step);
}

inline void mix(const MixArgs& args) {
  for (int64_t step = 0; step < args.steps; step += kTileSteps) mix_steps<Bf16>(args, step);
}

inline void unmix(const float* sums, int64_t head_dim, float factor, float* output) {
  for (int64_t block = 0; block < head_dim; block += 2 * kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) {
      output[block + 2 * i] = sums[block + i] * factor;
      output[block + 2 * i + 1] = sums[block + kLanes + i] * factor;
    }
  }
}

// Works in blocks of four rows, which never pass the end of a page.
inline void squared_norms(const Bf16* keys, int64_t num_tokens, int64_t head_dim, float* norms) {
  for (int64_t first = 0; first < num_tokens; first += 4) {
    Vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (int64_t at = 0; at < head_dim; at += 2 * kLanes) {
      for (int row = 0; row < 4; ++row) {
        const Vec even = load_half<0>(keys + (first + row) * head_dim + at);
        const Vec odd = load_half<1>(keys + (first + row) * head_dim + at);
        sums[row] = hn::MulAdd(odd, odd, hn::MulAdd(even, even, sums[row]));
      }
    }
    hn::StoreU(sums_of(sums[0], sums[1], sums[2], sums[3]), kFour, norms + first);
  }
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
