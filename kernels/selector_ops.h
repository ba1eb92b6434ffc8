// Arguments of the Selector's stages. An exchange between ranks follows each of the first
// three; docs/algorithm.md gives the formulas.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/attention_ops.h"

namespace sfi {

struct SelectorOptions {
  float alpha = 1;
  float prior_max = 0;
  float nms = 0;
  int32_t nms_radius = 16;
  float exclusivity = 0;
  float exclusivity_temperature = 2.0F;

  // Without a prior, key norms are unused, and the prior's fields in SelectorSums are undefined.
  constexpr bool has_prior() const { return prior_max > 0; }
  // If true, a score is just log(evidence), so only the best candidates need the logarithm taken.
  constexpr bool ranks_by_evidence() const { return !has_prior() && nms == 0 && exclusivity == 0; }
};

// The settings of the method's authors, which turn every stage on.
inline constexpr SelectorOptions kAuthorsSelector{
    .alpha = 0.5F, .prior_max = 0.25F, .nms = 1, .exclusivity = 0.85F};

// The prior is |key|^-0.5 * (exp(-kPriorDecay * u^kPriorShape) * (1 - u)^kPriorTail)^kPriorWeight.
inline constexpr double kPriorDecay = 0.5676;
inline constexpr double kPriorShape = 1.8;
inline constexpr double kPriorTail = 0.4;
inline constexpr double kPriorWeight = 0.7;
inline constexpr double kSelectorEpsilon = 1e-12;
inline constexpr double kLeastMixture = 1e-30;
inline constexpr int kExclusivityMinHeads = 3;

// One sequence's evidence (attention logits) on one rank, over some layers. The stages overwrite it
// as they go. A "list" is one layer and KV head, and gets a selection of its own.
struct SelectorArgs {
  SelectorOptions options;
  DeviceSpan<float> evidence;  // see EvidencePlace; every line starts at a multiple of 16 bytes
  int64_t layer_stride = 0;
  int32_t num_layers = 0;
  int32_t num_kv_heads = 0;
  int32_t num_rows = 0;                   // lines of logits in each list
  DeviceSpan<const AttentionPage> pages;  // in order of position
  int32_t first_candidate = 0;            // positions in the whole context
  int32_t end_candidate = 0;
  int32_t budget = 0;

  constexpr int64_t num_lists() const { return int64_t{num_layers} * num_kv_heads; }
  constexpr int64_t head_stride() const { return int64_t{num_rows + 1} * kPageTokens; }
  constexpr int64_t page_stride() const { return num_kv_heads * head_stride(); }
};

// The lines of one list in one page.
constexpr float* evidence_lines(const SelectorArgs& args, int64_t list, int64_t page_index) {
  return args.evidence.address() + list / args.num_kv_heads * args.layer_stride +
         page_index * args.page_stride() + list % args.num_kv_heads * args.head_stride();
}

// The tokens of a page that are candidates.
struct CandidateRange {
  int begin, end;

  constexpr CandidateRange(const SelectorArgs& args, const AttentionPage& page)
      : begin(clamp(args.first_candidate - page.first_position, 0, page.num_tokens)),
        end(clamp(args.end_candidate - page.first_position, begin, page.num_tokens)) {}

  // std::clamp returns a reference, which would put its operands in a GPU's local memory.
  static constexpr int clamp(int value, int low, int high) {
    if (value < low) return low;
    return value < high ? value : high;
  }

  constexpr bool holds(int token) const { return token >= begin && token < end; }
};

// Sums over the candidates of the evidence f and the prior r, before either is normalised.
struct SelectorSums {
  double f = 0, r = 0, ff = 0, fr = 0, rr = 0;

  constexpr SelectorSums& operator+=(const SelectorSums& other) {
    f += other.f;
    r += other.r;
    ff += other.ff;
    fr += other.fr;
    rr += other.rr;
    return *this;
  }
};

// The fused score is log(evidence * f + prior * r), with f and r not normalised.
struct Mixture {
  double evidence, prior;
};

// The weights of evidence and prior for one list. `all_sums` is [ranks][lists].
constexpr Mixture mixture_of(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums,
                             int64_t list) {
  SelectorSums sums;
  for (int64_t i = list; i < all_sums.size(); i += args.num_lists()) sums += all_sums.address()[i];
  if (!args.options.has_prior()) return {1 / sums.f, 0};
  const double prior_max = args.options.prior_max;
  const double ff = sums.ff / (sums.f * sums.f);
  const double fr = sums.fr / (sums.f * sums.r);
  const double distance = ff - 2 * fr + sums.rr / (sums.r * sums.r);
  double weight = (ff - fr) / (distance > kSelectorEpsilon ? distance : kSelectorEpsilon);
  weight = weight > 0 ? weight : 0;
  weight = weight < prior_max ? weight : prior_max;
  return {(1 - weight) / sums.f, weight / sums.r};
}

// A score and a position packed so that integer order ranks candidates: higher scores win, and ties
// go to the lower position. Zero means no candidate.
using RankedCandidate = uint64_t;

constexpr RankedCandidate rank_candidate(float score, int32_t position) {
  const auto bits = std::bit_cast<uint32_t>(score);
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return (uint64_t{ordered} << 32) | ~static_cast<uint32_t>(position);
}

constexpr float score_of(RankedCandidate candidate) {
  const auto ordered = static_cast<uint32_t>(candidate >> 32);
  return std::bit_cast<float>((ordered >> 31) != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

constexpr int32_t position_of(RankedCandidate candidate) {
  return static_cast<int32_t>(~static_cast<uint32_t>(candidate));
}

// Writes each line's log-sum-exp over this rank's candidates.
struct SumLogitsArgs {
  const SelectorArgs& selector;
  DeviceSpan<float> lse;  // [lists][rows]
};

// Computes evidence and prior from every rank's `lse`, and writes their sums.
struct WeighArgs {
  const SelectorArgs& selector;
  DeviceSpan<const float> all_lse;
  DeviceSpan<SelectorSums> sums;  // [lists]
};

// Scores this rank's candidates from every rank's `sums`, and writes the best.
struct ScoreArgs {
  const SelectorArgs& selector;
  DeviceSpan<const SelectorSums> all_sums;
  DeviceSpan<RankedCandidate> best;  // [lists][budget]
};

// When the members of a group hold different KV heads, exclusivity needs an exchange between them,
// and these two take the place of `score_candidates`. The first leaves each score, before
// exclusivity, in the first line of its list.
struct SumHeadsArgs {
  const SelectorArgs& selector;
  DeviceSpan<const SelectorSums> all_sums;
  // Written, as [layer][page][kPageTokens]: each candidate's log-sum-exp, over these heads, of its
  // scores divided by `exclusivity_temperature`.
  DeviceSpan<float> head_sums;
};

struct ScoreApartArgs {
  const SelectorArgs& selector;
  DeviceSpan<const float> all_head_sums;  // in blocks of one size
  int32_t num_blocks = 1;
  DeviceSpan<RankedCandidate> best;  // [lists][budget]

  constexpr float head_sum(int64_t block, int64_t index) const {
    return all_head_sums.address()[all_head_sums.size() / num_blocks * block + index];
  }
};

// Of a candidate, within one block of those sums.
constexpr int64_t head_sum_index(const SelectorArgs& args, int64_t layer, int64_t page_index,
                                 int64_t token) {
  return (layer * args.pages.size() + page_index) * kPageTokens + token;
}

// Picks each list's top `budget` from all ranks' best. Each list must have that many candidates.
struct PickArgs {
  // [ranks][lists][budget], each run in order of position and padded with zeros.
  DeviceSpan<const RankedCandidate> best;
  int64_t num_lists = 0;
  int32_t budget = 0;
  DeviceSpan<RankedCandidate> selected;  // written: [lists][budget], in order of position
};

// Applies `follow`, `memory` and `recency` to one sequence's selection. A candidate outside a
// list's top `budget` cannot lift any token into the support, so only those are needed as input.
struct FinishArgs {
  float follow = 0, follow_decay = 0, memory = 0, recency = 0;  // as in SfiOptions
  int32_t recent = 0;
  int32_t budget = 0;
  int32_t end_candidate = 0;               // must not decrease from one call to the next
  DeviceSpan<const RankedCandidate> best;  // [lists][budget], in order of position
  // Shaped like `best`. Holds the last selection, unless `memory` is 0, and receives the new one.
  DeviceSpan<RankedCandidate> selection;

  constexpr int64_t num_lists() const { return best.size() / budget; }
};

}  // namespace sfi
