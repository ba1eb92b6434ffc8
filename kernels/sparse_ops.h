// The operations with which a sparse prefill chooses its blocks. Attention then takes the choice as
// a BlockChoice. docs/prefill.md gives the rule.
#pragma once

#include <algorithm>

#include "kernels/attention_ops.h"

namespace sfi {

// A summary page has the layout of any other. Its tokens are the mean rows of a rank's blocks, in
// order, so it stands for this many of that rank's pages.
inline constexpr int kPagesPerSummary = kPageTokens / kBlocksPerPage;

// A query's log-sum-exp over the mean rows travels as a partial result that has no output.
constexpr HeadShape without_outputs(HeadShape heads) {
  heads.head_dim = 0;
  return heads;
}

// Which of one rank's blocks each run of a chunk sees. A run is the rows of one page. It reads that
// page and the one before it whole, and all earlier blocks are its candidates.
struct BlockPlaces {
  int32_t first_run = 0;  // this and `first_own` count the context's pages
  int32_t num_runs = 0;
  int32_t first_own = 0;
  int32_t num_ranks = 1;  // the rank has one page in this many
  int32_t num_kv_heads = 0;

  constexpr int32_t blocks_before(int32_t page) const {
    return (page - first_own + num_ranks - 1) / num_ranks * kBlocksPerPage;
  }
  constexpr int32_t num_candidates(int64_t run) const {
    return blocks_before(first_run + static_cast<int32_t>(run) - 1);
  }
  constexpr int32_t num_seen(int64_t run) const {
    return blocks_before(first_run + static_cast<int32_t>(run) + 1);
  }
  // The context's first block is always read. It holds the sink, so its score sets no standard.
  constexpr int32_t first_ranked() const { return first_own == 0 ? 1 : 0; }

  // Each run and KV head has a line of scores, and one of uses.
  constexpr int64_t num_lines() const { return int64_t{num_runs} * num_kv_heads; }
  constexpr int32_t line_size() const {
    return static_cast<int32_t>(round_up(num_seen(num_runs - 1), kBlockTokens));
  }
};

// Each move goes from one layer of a full page to its first mean row in a summary page, for every
// KV head. In int8, the means have no norms.
struct SummarizeArgs {
  HeadShape heads;
  DeviceSpan<const Bf16> from;
  DeviceSpan<Bf16> to;
  DeviceSpan<const KvMove> moves;
};

// A candidate's score is the sum, over a run's queries, of the square of its mean key's softmax
// weight.
struct ScoreBlocksArgs {
  BlockPlaces places;
  // A group for each run, whose tokens are its candidates' mean rows. It has no partial results.
  AttentionArgs means;
  DeviceSpan<const float> lse;  // over all ranks' candidates: see without_outputs
  DeviceSpan<float> scores;     // written for the candidates: [lines][line_size]
  DeviceSpan<float> best;       // written: [lines], 0 where no candidate is ranked

  constexpr float lse_of(const AttentionRow& row, int64_t head) const {
    return lse.address()[row.partial_index * partial_size(without_outputs(means.heads)) + head];
  }
};

// Keeps a candidate if the root mean square of its weights reaches `threshold` times the lesser of
// 1 / sqrt(candidates) and three times the best on any rank.
struct ChooseBlocksArgs {
  BlockPlaces places;
  DeviceSpan<const float> scores;
  DeviceSpan<const float> all_best;  // [ranks][lines]
  float threshold = 0;
  int32_t run_queries = 0;        // for one KV head
  DeviceSpan<BlockUse> uses;      // written: [lines][line_size]
  DeviceSpan<int32_t> num_whole;  // written: [lines]

  constexpr float least_score(int64_t line) const {
    float best = 0;
    for (int64_t i = line; i < all_best.size(); i += places.num_lines())
      best = all_best.address()[i] > best ? all_best.address()[i] : best;
    const int64_t num_candidates =
        (places.first_run + line / places.num_kv_heads - 1) * kBlocksPerPage;
    const float even = static_cast<float>(run_queries) / static_cast<float>(num_candidates);
    return threshold * threshold * (9 * best < even ? 9 * best : even);
  }
  constexpr BlockUse use_of(int64_t line, int32_t block, float least) const {
    const int64_t run = line / places.num_kv_heads;
    if (block >= places.num_seen(run)) return BlockUse::unseen;
    const bool is_left_out = block >= places.first_ranked() && block < places.num_candidates(run) &&
                             scores.address()[line * places.line_size() + block] < least;
    return is_left_out ? BlockUse::mean : BlockUse::whole;
  }
};

}  // namespace sfi
