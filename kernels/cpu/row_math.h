// Small pieces that the plain and the tuned kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/cpu/kernel_set.h"
#include "kernels/selector_ops.h"

namespace sfi::cpu {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

inline float* row_of(const Rows& rows, int64_t index) {
  return rows.data.address() + index * rows.stride;
}

// `to` may be `from`.
inline void apply_norm(const Norm& norm, const float* from, float* to) {
  const int64_t size = norm.scale.columns;
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; ++i) squares += from[i] * from[i];
  const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + norm.epsilon);
  with_elements(norm.scale.type, norm.scale.data.get(), [&](const auto* scale) {
    for (int64_t i = 0; i < size; ++i) to[i] = from[i] * factor * to_float(scale[i]);
  });
}

inline float log_add(float a, float b) {
  const float high = std::max(a, b);
  return high == kMinusInfinity ? high : high + std::log1p(std::exp(std::min(a, b) - high));
}

// One head's part of a row of partial results.
struct HeadPartial {
  float* output;
  float* lse;
  int64_t head_dim;

  HeadPartial(const HeadShape& heads, float* partials, int64_t row, int64_t head)
      : output(partials + row * partial_size(heads) + head * heads.head_dim),
        lse(partials + row * partial_size(heads) + heads.query_size() + head),
        head_dim(heads.head_dim) {}

  void clear() const {
    std::fill_n(output, head_dim, 0.0F);
    *lse = kMinusInfinity;
  }

  void assign(const float* other_output, float other_lse) const {
    if (other_lse == kMinusInfinity) return clear();
    std::copy_n(other_output, head_dim, output);
    *lse = other_lse;
  }

  void merge(const float* other_output, float other_lse) const {
    if (other_lse == kMinusInfinity) return;
    const float share = 1 / (1 + std::exp(*lse - other_lse));
    for (int64_t i = 0; i < head_dim; ++i) output[i] += share * (other_output[i] - output[i]);
    *lse = log_add(*lse, other_lse);
  }
};

inline int visible_tokens(const AttentionPage& page, int32_t position) {
  return std::clamp(position - page.first_position + 1, 0, page.num_tokens);
}

// The page's leading tokens that lie before a row's window.
inline int hidden_tokens(const AttentionPage& page, int32_t position, int32_t window) {
  return std::clamp(position - page.first_position + 1 - window, 0, page.num_tokens);
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float activate(Activation activation, float x) {
  if (activation == Activation::sigmoid) return sigmoid(x);
  return x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}

inline float element_of(const Weight& weight, int64_t index) {
  return with_elements(weight.type, weight.data.get(),
                       [&](const auto* elements) { return to_float(elements[index]); });
}

// What a gate multiplies a row's value in that column by.
inline float gate_factor(const GateArgs& args, int64_t row, int64_t column) {
  const float threshold =
      args.thresholds ? element_of(*args.thresholds, column / args.runs.size) : 0;
  return activate(args.activation, row_of(args.gates, row)[args.runs.gate_of(column)] - threshold);
}

// The share of a DeltaNet head's state that is left after a row.
inline float kept_share(const DeltaWeights& weights, const DeltaHead& head, const float* inputs) {
  const float decay = inputs[head.decay] + element_of(weights.decay_bias, head.index);
  const float softplus = std::max(decay, 0.0F) + std::log1p(std::exp(-std::abs(decay)));
  return std::exp(-std::exp(element_of(weights.log_rates, head.index)) * softplus);
}

// One line of a row's evidence for a page.
inline float* evidence_line(const AttentionArgs& args, const EvidencePlace& place,
                            const AttentionPage& page, int64_t kv_head, int64_t line) {
  const int64_t list = int64_t{page.evidence_index} * args.heads.num_kv_heads + kv_head;
  return args.evidence.address() + place.offset + (list * place.num_lines + line) * kPageTokens;
}

inline void fill_outside(const CandidateRange& range, float* line, float value) {
  std::fill(line, line + range.begin, value);
  std::fill(line + range.end, line + kPageTokens, value);
}

// Of one line over all ranks, from [ranks][lists][rows].
inline float total_lse(const SelectorArgs& args, DeviceSpan<const float> all_lse, int64_t list,
                       int64_t row) {
  float total = kMinusInfinity;
  for (int64_t i = list * args.num_rows + row; i < all_lse.size();
       i += args.num_lists() * args.num_rows) {
    total = log_add(total, all_lse.address()[i]);
  }
  return total;
}

// Into the L2 cache, for memory that is read once some arithmetic has been done.
inline void prefetch_bytes(const void* from, int64_t count) {
  for (int64_t at = 0; at < count; at += kCacheLineBytes)
    __builtin_prefetch(static_cast<const std::byte*>(from) + at, 0, 2);
  asm volatile("");  // GCC drops calls of a function that only prefetches
}

// The evidence is too large for the caches, and its lines too short for the processor to foresee.
inline void prefetch_lines(const float* lines, int64_t count) {
  constexpr int64_t kCacheLineFloats = 16;
  for (int64_t at = 0; at < count * kPageTokens; at += kCacheLineFloats)
    __builtin_prefetch(lines + at);
}

}  // namespace sfi::cpu
