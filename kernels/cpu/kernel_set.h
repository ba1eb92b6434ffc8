// The innermost loops, in one version for each instruction set. The threaded kernels are written
// once, on top of these.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <optional>
#include <string>
#include <vector>

#include "common/numbers.h"
#include "kernels/recall_ops.h"
#include "kernels/state_ops.h"

namespace sfi::cpu {

// Lengths that `dot` and the attention loops take are multiples of this.
inline constexpr int64_t kSizeMultiple = 32;
inline constexpr int64_t kLogitsMultiple = 64;
// The most rows whose sums one pass of a product keeps in registers.
inline constexpr int64_t kBlockRows = 6;
// With more rows than this, products on pairs of bf16 round their f32 operands. Fewer rows leave
// time for a second product, with what the rounding lost.
inline constexpr int64_t kMaxPreciseRows = 3;
inline constexpr int64_t kTileTokens = 64;
inline constexpr int64_t kMostLanes = 16;
inline constexpr int64_t kCacheLineBytes = 64;
// Loops that are bound by memory read this many runs of rows, far apart, in step. A core's hardware
// prefetcher then keeps more reads in flight than one run, or prefetch instructions, can.
inline constexpr int64_t kRuns = 4;

// Cuts `count` rows into kRuns runs of `steps` rows. Later runs move back to stay inside, and so
// may repeat rows of earlier ones.
struct Runs {
  int64_t count;
  int64_t steps = ceil_div(count, kRuns);

  int64_t first(int64_t run) const { return std::min(run * steps, count - steps); }
  int64_t num_repeated(int64_t run) const { return std::min(run * steps - first(run), steps); }
};

// Hides where `address` came from. The compiler then keeps no copy of what was loaded from it, and
// does not work out a whole block's addresses ahead, only to spill them.
template <typename T>
inline T* afresh(T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Fetches memory that will soon be read, a little at each turn of an inner loop.
// A burst would stall the processor, and then leave the memory idle.
struct Prefetcher {
  const void* at = nullptr;
  int64_t stride = 0;  // in bytes, up to a cache line

  void step() {
    __builtin_prefetch(at);
    at = static_cast<const std::byte*>(at) + stride;
  }
};

// For each word of a product's depth. Wider vectors get through their operands sooner.
constexpr int prefetches_per_word(int64_t lanes) { return lanes == kMostLanes ? 2 : 1; }

// Calls `work(first, count)` for as few blocks of rows as can be. They are of even sizes, since a
// small block is inefficient.
template <typename Work>
void for_row_blocks(int64_t num_rows, Work work) {
  for (int64_t first = 0; first < num_rows;) {
    const int64_t left = num_rows - first;
    int64_t count = left >= 3 * kBlockRows ? kBlockRows : left;
    if (count > kBlockRows) count = left > 2 * kBlockRows ? (left + 2) / 3 : (left + 1) / 2;
    work(first, count);
    first += count;
  }
}

// output[i][step][run] = inputs[i] . runs[run][step], reading the rows from memory once.
struct DotArgs {
  const float* inputs;  // rows from `pack_input`, `size` floats apart
  int64_t num_inputs;
  DType type;
  std::array<const void*, kRuns> runs;  // each [steps][size]
  int64_t steps;
  int64_t size;
  float* output;
  int64_t output_stride;  // between inputs
  // FP8 and MXFP4 are scaled as they are summed. These start at each run's first row.
  std::array<const float*, kRuns> scales{};
  std::array<const uint8_t*, kRuns> exponents{};
  int scale_shift = kScalePerRow;
};

// output[i][j] = inputs[i] . rows[j], for up to kBlockRows inputs and kDotBlockOutputs rows.
inline constexpr int64_t kDotBlockOutputs = 2 * kRuns;
struct DotBlockArgs {
  const float* inputs;  // as in DotArgs
  int64_t num_inputs;
  DType type;
  const void* rows;  // [kDotBlockOutputs][size]
  int64_t size;
  float* output;
  int64_t output_stride;
};

// c[i][:] (+)= the sum over k of a[i][k] * b[k][:]. Elements of `a` and `b` are 32-bit words, each
// holding `values_per_word` steps of the sum.
struct ProductArgs {
  const float* a;  // [num_rows][depth]
  int64_t a_stride;
  const float* b;  // [depth][width]
  int64_t b_stride;
  float* c;  // [num_rows][width]
  int64_t c_stride;
  int64_t num_rows, depth;
  int64_t width;  // a multiple of `lanes`
  bool accumulate;
};

// Padded, so that the rows do not all fall in one set of the cache.
inline constexpr int64_t kMixLine = kRuns * kPageTokens + 16;

// sums[i][:] += the sum of weights[i][step][run] * runs[run][step][:], reading the values once.
struct MixArgs {
  float* weights;  // [num_rows][kMixLine]; may be overwritten
  int64_t num_rows;
  std::array<const Bf16*, kRuns> runs;  // each [steps][stored row]
  int64_t steps;
  int64_t head_dim;
  float* sums;  // [num_rows][head_dim], each in the order of `unmix`
};

// Matrix products, either in f32 or on pairs of bf16.
struct MatrixKernels {
  int64_t lanes;
  int64_t block_width;  // the most columns of `multiply_block`
  int64_t values_per_word;
  // Lays out a row for `dot` against a matrix of `type`.
  void (*pack_input)(const float* row, int64_t size, DType type, float* packed);
  void (*dot)(const DotArgs& args);
  // Only on 16 lanes. It steps `ahead` once for every kSizeMultiple elements of each row.
  void (*dot_block)(const DotBlockArgs& args, Prefetcher& ahead);
  // Turns matrix elements into words for `multiply`.
  void (*to_words)(DType type, const void* elements, int64_t count, float* words);
  // On up to kBlockRows rows, or on any number if `block_rows` is larger.
  void (*multiply_block)(const ProductArgs& args, Prefetcher& ahead);
  // Arithmetic on registers alone. Returns the operations done.
  double (*burn)(int64_t rounds);
  int64_t block_rows = kBlockRows;  // whose sums stay in registers together

  // How often `multiply` steps its Prefetcher.
  int64_t num_steps(int64_t num_rows, int64_t depth, int64_t width) const {
    return ceil_div(num_rows, block_rows) * ceil_div(width, block_width) * depth *
           prefetches_per_word(lanes);
  }
  void multiply(const ProductArgs& args, Prefetcher& ahead) const {
    if (block_rows > kBlockRows) return multiply_block(args, ahead);
    ProductArgs block = args;
    for (int64_t column = 0; column < args.width; column += block_width) {
      block.b = args.b + column;
      block.width = std::min(block_width, args.width - column);
      for_row_blocks(args.num_rows, [&](int64_t first, int64_t count) {
        block.a = args.a + first * args.a_stride;
        block.c = args.c + first * args.c_stride + column;
        block.num_rows = count;
        multiply_block(block, ahead);
      });
    }
  }
};

// A softmax in progress.
struct RunningSoftmax {
  float highest = -1e30F;  // finite, so that a stretch of minus infinities is harmless
  float sum = 0;
};

// Adds a tile's logits, which are in base 2, to each row's softmax.
struct SoftmaxTileArgs {
  float* logits;  // [num_rows][kTileTokens]; become weights
  int64_t stride;
  int64_t num_rows;
  bool to_pairs;   // whether the weights are pairs of bf16
  float* highest;  // [num_rows]
  float* sums;     // [num_rows][kMostLanes], each row in parts
  float* output;   // [num_rows][head_dim], rescaled to the new highest
  int64_t head_dim;
};

// to[word][row] = from[row][word]. It reads and writes rows up to a multiple of the lanes.
struct TransposeArgs {
  const void* from;
  int64_t from_stride;  // in words
  int64_t num_rows, num_words;
  float* to;
  int64_t to_stride;
  bool widens;  // whether each word is a pair of bf16, which becomes two rows of f32
};

// Decoding's loops over the stored rows of one KV type. `dot` takes keys as its runs.
struct DecodeKernels {
  void (*pack_input)(const float* row, int64_t size, DType type, float* packed);
  void (*dot)(const DotArgs& args);
  void (*mix)(const MixArgs& args);
  void (*unmix)(const float* sums, int64_t head_dim, float factor, float* output);
  void (*squared_norms)(const Bf16* keys, int64_t num_tokens, int64_t head_dim, float* norms);
  // So many queries divide each vector's lanes between them. `dot` then computes whole groups.
  int64_t group_size = 1;
};

inline constexpr int kMostScannedChannels = 256;

// Guesses the logits of some pages of one run, for the query heads that share their sketches: see
// ChooseRecalledArgs.
struct ScanArgs {
  static constexpr int kPagesAhead = 2;

  SketchLayout layout;
  const Bf16* const* sketches;  // [num_pages + kPagesAhead]; the last are only fetched
  int num_pages;
  const Bf16* spreads;
  const float* queries;  // [num_heads][head_dim]
  const float* lse;      // [num_heads]
  int num_heads;
  float scale;
  float* guesses;  // written: [num_pages][kPageTokens], the highest of any head
};

// One value head of one run of a DeltaArgs. Both of the head's sizes are multiples of kMostLanes.
struct DeltaTask {
  static constexpr int64_t kChunkRows = 16;

  const DeltaArgs& args;
  const DeltaRun& run;
  int32_t index;
  float* room;  // of `room_size` floats

  // The state is padded there, so that its rows do not fall in a few sets of the cache.
  static int64_t room_size(const DeltaShape& shape) {
    return shape.key_dim * (shape.value_dim + kMostLanes) +
           2 * (shape.num_taps + 2 * kChunkRows) * (shape.num_channels() + 2 * kChunkRows);
  }
};

// The rest, always in f32. The Selector's loops work on whole lines of kPageTokens.
struct VectorKernels {
  const char* name;
  MatrixKernels f32;

  // Scales `count` elements, as `to_words` for f32 or for pairs. With pairs, `count` is a multiple
  // of kSizeMultiple.
  void (*fp8_to_words)(const Fp8* elements, int64_t count, float scale, bool to_pairs,
                       float* words);
  // The same for some columns of an MXFP4 row, whose ends are multiples of kMostLanes.
  void (*fp4_to_words)(const Fp4Pair* row, const uint8_t* exponents, const Range& columns,
                       bool to_pairs, float* words);
  // gates[i] = silu(gates[i]) * ups[i]; both have room for a whole last vector.
  void (*gate)(float* gates, const float* ups, int64_t count);
  // values[i] *= the activation of gates[i].
  void (*apply_gates)(Activation activation, const float* gates, int64_t count, float* values);
  void (*run_delta)(const MatrixKernels& matrix, const DeltaTask& task);
  // Multiplies `count` values, a multiple of kSizeMultiple, by `scale`, and rounds as `to_bf16`
  // does.
  void (*round_to_pairs)(const float* values, int64_t count, float scale, float* words);
  // Joins rows 2k and 2k + 1 of `rows` into row k of bf16 pairs, in place.
  void (*pair_rows)(float* rows, int64_t num_pairs, int64_t width);

  // Adds `count` logits, a multiple of kLogitsMultiple, to `softmax`, writes their weights, and
  // returns the factor by which earlier weights have shrunk.
  float (*softmax_line)(const float* logits, int64_t count, RunningSoftmax& softmax,
                        float* weights);
  // Parts a line of interleaved runs.
  void (*split_runs)(const float* line, int64_t steps, float* const* runs);
  DecodeKernels decode_bf16, decode_int8;
  DecodeKernels decode_in_four_lanes, decode_in_two_lanes;  // a query; for bf16 on AVX2 only
  void (*softmax_tile)(const SoftmaxTileArgs& args);
  // Adds `addends` to each of `num_rows` rows of `size`, a multiple of the lanes.
  void (*add_to_rows)(const float* addends, int64_t size, float* rows, int64_t num_rows,
                      int64_t stride);
  // These three step `ahead` once for each cache line that they read. The last two turn `count`
  // rows of `size` elements into rows of f32, or each two into a row of pairs, `stride` apart.
  void (*transpose)(const TransposeArgs& args, Prefetcher& ahead);
  void (*widen_values)(const Bf16* rows, int64_t count, int64_t size, float* to, int64_t stride,
                       Prefetcher& ahead);
  void (*pair_values)(const Bf16* rows, int64_t count, int64_t size, float* to, int64_t stride,
                      Prefetcher& ahead);
  // The elements of one int8 row: exactly, and rounded to bf16.
  void (*int8_to_floats)(const Bf16* row, int64_t head_dim, float* elements);
  void (*int8_to_pairs)(const Bf16* row, int64_t head_dim, float* words);

  // The prior's factor for each place in a page that starts `offset` past the first candidate.
  void (*position_prior)(int32_t offset, int32_t num_candidates, float* line);
  // Turns a list's first line into evidence and its last into the prior, if there is one.
  SelectorSums (*weigh)(float* lines, const float* lse, int64_t num_rows, float alpha,
                        const float* position_prior);
  // The same from lines of exponentials, followed by their offsets. Returns the evidence's sum.
  double (*add_lines)(float* lines, const float* lse, int64_t num_rows);
  void (*fuse)(float* evidence, const float* prior, Mixture mixture);
  void (*suppress)(float* scores, const SelectorOptions& options);
  void (*push_apart)(float* scores, int64_t num_heads, int64_t head_stride,
                     const SelectorOptions& options);
  // Writes the indices of the scores that reach `least`, and returns how many.
  int64_t (*find_at_least)(const float* scores, float least, int32_t* indices);

  // `rows` is a page's keys or values in f32, and is overwritten.
  void (*sketch_half)(const SketchLayout& layout, bool of_value, float* rows, Bf16* sketch);
  void (*scan_sketch)(const ScanArgs& args);
  // highest[i] is the greatest of values[i], values[i + width] and so on. Both sizes are multiples
  // of kPageTokens.
  void (*fold_highest)(const float* values, int64_t count, int64_t width, float* highest);
  // A value that at least `wanted` of `count` values reach, and no more unless some are equal.
  // `count` is a multiple of kMostLanes.
  float (*find_threshold)(const float* values, int64_t count, int64_t wanted);
  void (*expand_row)(const SketchLayout& layout, const Bf16* sketch, int token, bool of_value,
                     float* to);

  // Reads `count` floats, a multiple of 1024, in `streams` sequential runs at once.
  float (*read)(const float* data, int64_t count, int64_t streams);
};

constexpr bool is_scaled_along_rows(DType type) {
  return type == DType::fp8 || type == DType::mxfp4;
}

struct KernelSet {
  VectorKernels vector;
  std::optional<MatrixKernels> bf16;
  std::optional<MatrixKernels> tiles;  // on pairs of bf16 too, but only for many rows

  std::string name() const {
    if (tiles) return "AMX";
    return bf16 ? "AVX512-BF16" : vector.name;
  }
  bool rounds_operands() const { return bf16 || tiles; }
  const MatrixKernels& fastest() const { return panels(DType::bf16, kSizeMultiple); }
  // For products with a matrix of `type` whose rows have `size` elements.
  const MatrixKernels& matrix(DType type, int64_t size) const {
    return bf16 && type == DType::bf16 && size % kSizeMultiple == 0 ? *bf16 : vector.f32;
  }
  // The same for many rows, against which types with scales are worth widening to bf16.
  const MatrixKernels& panels(DType type, int64_t size) const {
    if (has_scales(type)) type = DType::bf16;
    return tiles && type == DType::bf16 && size % kSizeMultiple == 0 ? *tiles : matrix(type, size);
  }
  // For tiled attention. Fewer queries would leave most of AMX's rows empty.
  const MatrixKernels& attention(int64_t head_dim, int64_t num_queries) const {
    return num_queries < kMostLanes ? matrix(DType::bf16, head_dim) : panels(DType::bf16, head_dim);
  }

  // The rest choose between kernels, by limits that were measured.
  bool is_avx2() const { return vector.f32.lanes == 8 && !rounds_operands(); }
  // Panels pay for staging the weights and for padding the rows. They win early only against loops
  // that lack the registers, or that must widen each weight in every pass.
  int64_t least_panel_rows(DType type) const {
    if (is_scaled_along_rows(type) || (rounds_operands() && type == DType::int8) ||
        (tiles && type == DType::bf16))
      return 14;
    return vector.f32.dot_block != nullptr || (is_avx2() && type == DType::bf16) ? 65 : 14;
  }
  int64_t least_tiled_queries(const HeadShape& heads) const {
    if (heads.kv_type == KvType::int8) return 20;
    if (bf16) return 1;
    return vector.f32.lanes == kMostLanes ? 9 : 16;
  }
  const DecodeKernels& decode(const HeadShape& heads, int64_t num_queries = 1) const {
    if (heads.kv_type == KvType::int8) return vector.decode_int8;
    if (is_avx2() && num_queries == 8) return vector.decode_in_two_lanes;
    if (is_avx2() && num_queries >= 4) return vector.decode_in_four_lanes;
    return vector.decode_bf16;
  }
};

// Those that this processor runs, fastest first. Empty if it has no vector instructions that we
// use.
std::vector<KernelSet> supported_kernel_sets();

// In simd.cpp, fastest first.
std::vector<VectorKernels> supported_vector_kernels();

// In avx512_bf16.cpp. Empty if this processor lacks the instructions.
std::optional<MatrixKernels> avx512_bf16_kernels();

// Two values in a word, as bf16: `low` is the earlier step of a sum.
inline float pair_word(Bf16 low, Bf16 high) {
  return std::bit_cast<float>(uint32_t{low.bits} | (uint32_t{high.bits} << 16));
}

}  // namespace sfi::cpu
