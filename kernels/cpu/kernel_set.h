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
#include "kernels/selector_ops.h"

namespace sfi::cpu {

// Lengths that `dot` and the attention loops take are multiples of this.
inline constexpr int64_t kSizeMultiple = 32;
inline constexpr int64_t kLogitsMultiple = 64;
// Rows of a matrix that one pass of `multiply` covers.
inline constexpr int64_t kBlockRows = 4;
// Vectors across a full panel.
inline constexpr int kPanelVectors = 3;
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
};

// Where panel `index` starts, when `count` columns are cut into as few panels as can be. They share
// the vectors evenly, since a panel of one vector runs at half the speed.
constexpr int64_t panel_start(int64_t count, int64_t lanes, int64_t index) {
  const int64_t num_vectors = ceil_div(count, lanes);
  return std::min(num_vectors * index / ceil_div(num_vectors, kPanelVectors) * lanes, count);
}

// c[i][:] (+)= the sum over k of a[i][k] * b[k][:]. Elements of `a` and `b` are 32-bit words, each
// holding `values_per_word` steps of the sum.
struct PanelArgs {
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;    // [depth][width]
  float* c;          // [num_rows][width]
  int64_t num_rows;  // a multiple of kBlockRows
  int64_t depth;
  int64_t width;  // 1 to kPanelVectors times `lanes`
  bool accumulate;
};

// Rows of a product between two bursts of prefetches. The processor would stall on a longer burst.
inline constexpr int64_t kFetchedRows = 3 * kBlockRows;

// Padded, so that the rows do not all fall in one set of the cache.
inline constexpr int64_t kMixLine = kRuns * kPageTokens + 16;
inline constexpr int64_t kPairedMixMultiple = 64;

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
  int64_t values_per_word;
  // Lays out a row for `dot` against a matrix of `type`.
  void (*pack_input)(const float* row, int64_t size, DType type, float* packed);
  void (*dot)(const DotArgs& args);
  // Turns matrix elements into words for `multiply`.
  void (*to_words)(DType type, const void* elements, int64_t count, float* words);
  void (*multiply)(const PanelArgs& args);
  // Arithmetic on registers alone. Returns the operations done.
  double (*burn)(int64_t rounds);
  // On pairs, for several rows and a head size that is a multiple of kPairedMixMultiple. It rounds
  // the weights to bf16, and its sums are in order.
  void (*mix)(const MixArgs& args) = nullptr;

  // Goes kFetchedRows at a time while `fetch(first_row)`, which prefetches, returns true.
  template <typename Fetch>
  void multiply_fetching(PanelArgs product, Fetch fetch) const {
    const int64_t num_rows = product.num_rows;
    for (int64_t row = 0; row < num_rows; row += product.num_rows) {
      product.num_rows = std::min(fetch(row) ? kFetchedRows : num_rows, num_rows - row);
      multiply(product);
      product.a += product.num_rows * product.a_row_stride;
      product.c += product.num_rows * product.width;
    }
  }
};

// A softmax in progress.
struct RunningSoftmax {
  float highest = -1e30F;  // finite, so that a stretch of minus infinities is harmless
  float sum = 0;
};

// One tile of flash attention, with a column for each query. Logits are in base 2.
struct SoftmaxTileArgs {
  float* logits;  // [num_tokens][width]; become weights
  int64_t num_tokens;
  int64_t width;
  float* highest;  // [width]
  float* sums;     // [width]
  float* output;   // [head_dim][width], rescaled to the new highest
  int64_t head_dim;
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

// The rest, always in f32. The Selector's loops work on whole lines of kPageTokens.
struct VectorKernels {
  const char* name;
  MatrixKernels f32;

  // gates[i] = silu(gates[i]) * ups[i]; both have room for a whole last vector.
  void (*gate)(float* gates, const float* ups, int64_t count);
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
  // Turns `count` rows of `size` elements into f32 rows that are `stride` apart.
  void (*widen_rows)(const Bf16* rows, int64_t count, int64_t size, float* to, int64_t stride);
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

  // Reads `count` floats, a multiple of 1024, in `streams` sequential runs at once.
  float (*read)(const float* data, int64_t count, int64_t streams);
};

struct KernelSet {
  VectorKernels vector;
  std::optional<MatrixKernels> bf16;

  std::string name() const { return bf16 ? "AVX512-BF16" : vector.name; }
  // For products with a matrix of `type` whose rows have `size` elements.
  const MatrixKernels& matrix(DType type, int64_t size) const {
    return bf16 && type == DType::bf16 && size % kSizeMultiple == 0 ? *bf16 : vector.f32;
  }
  // The same for many rows, against which int8 is worth widening to bf16.
  const MatrixKernels& panels(DType type, int64_t size) const {
    return matrix(type == DType::int8 ? DType::bf16 : type, size);
  }
  bool mixes_pairs(const HeadShape& heads) const {
    return bf16 && heads.kv_type == KvType::bf16 && heads.head_dim % kPairedMixMultiple == 0;
  }

  // The rest choose between kernels, by limits that were measured.
  bool is_avx2() const { return vector.f32.lanes == 8 && !bf16; }
  // On AVX2, widening the weights for the panels costs as much as ten rows.
  int64_t least_panel_rows(DType type) const { return is_avx2() && type == DType::bf16 ? 65 : 14; }
  int64_t least_flash_queries(const HeadShape& heads) const {
    if (mixes_pairs(heads)) return 48;
    return is_avx2() && heads.kv_type == KvType::bf16 ? 60 : 20;
  }
  DecodeKernels decode(const HeadShape& heads, int64_t num_queries = 1) const {
    constexpr int64_t kMinPairedQueries = 6;

    if (heads.kv_type == KvType::int8) return vector.decode_int8;
    if (is_avx2() && num_queries == 8) return vector.decode_in_two_lanes;
    if (is_avx2() && num_queries >= 4) return vector.decode_in_four_lanes;
    DecodeKernels kernels = vector.decode_bf16;
    kernels.pack_input = matrix(DType::bf16, heads.head_dim).pack_input;
    kernels.dot = matrix(DType::bf16, heads.head_dim).dot;
    if (mixes_pairs(heads) && num_queries >= kMinPairedQueries) {
      kernels.mix = bf16->mix;
      kernels.unmix = vector.decode_int8.unmix;  // whose sums are in order too
    }
    return kernels;
  }
};

// Those that this processor runs, fastest first. Empty if it has no vector instructions that we
// use.
std::vector<KernelSet> supported_kernel_sets();

// In simd.cpp, fastest first.
std::vector<VectorKernels> supported_vector_kernels();

// In avx512_bf16.cpp. Empty if this processor lacks the instructions, or is faster in f32.
std::optional<MatrixKernels> avx512_bf16_kernels();

// Two values in a word, as bf16: `low` is the earlier step of a sum.
inline float pair_word(Bf16 low, Bf16 high) {
  return std::bit_cast<float>(uint32_t{low.bits} | (uint32_t{high.bits} << 16));
}

// Writes `row` as words, `stride` floats apart: a column of a panel.
inline void pack_column(const MatrixKernels& kernels, const float* row, int64_t size, float factor,
                        float* column, int64_t stride) {
  if (kernels.values_per_word == 1) {
    for (int64_t i = 0; i < size; ++i) column[i * stride] = row[i] * factor;
    return;
  }
  for (int64_t i = 0; i < size / 2; ++i) {
    column[i * stride] = pair_word(to_bf16(row[2 * i] * factor), to_bf16(row[2 * i + 1] * factor));
  }
}

}  // namespace sfi::cpu
