#include <span>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/stored_rows.h"

namespace sfi::cpu {
namespace {

// `sums` has room for a head.
void write_mean(const HeadShape& heads, const Bf16* rows, float* sums, Bf16* mean) {
  std::fill_n(sums, heads.head_dim, 0.0F);
  for (int token = 0; token < kBlockTokens; ++token, rows += heads.kv_row_size()) {
    for (int i = 0; i < heads.head_dim; ++i)
      sums[i] += stored_element(heads, rows, i) / kBlockTokens;
  }
  store_row(heads, sums, 0, mean);
}

double score_mean(const ScoreBlocksArgs& args, const AttentionGroup& group, int64_t kv_head,
                  const Bf16* key) {
  const AttentionArgs& means = args.means;
  const HeadShape& heads = means.heads;
  double score = 0;
  for (const AttentionRow& row :
       std::span(means.rows.address() + group.first_row, group.num_rows)) {
    for (int64_t i = 0; i < heads.group_size(); ++i) {
      const int64_t head = kv_head * heads.group_size() + i;
      const float* query = means.queries.address() + row.query_offset + head * heads.head_dim;
      score += std::exp(2 * (stored_dot(heads, query, key) * means.scale - args.lse_of(row, head)));
    }
  }
  return score;
}

}  // namespace

void PlainDevice::summarize(const SummarizeArgs& args) {
  const HeadShape& heads = args.heads;
  const int64_t num_halves = int64_t{2} * heads.num_kv_heads;  // keys or values
  const int64_t row_size = heads.kv_row_size();
  threads_.for_each(args.moves.size() * num_halves, [&](int64_t task, Scratch& scratch) {
    const KvMove& move = args.moves.address()[task / num_halves];
    const int64_t half = task % num_halves * kPageTokens * row_size;
    for (int64_t block = 0; block < kBlocksPerPage; ++block) {
      write_mean(heads, args.from.address() + move.from + half + block * kBlockTokens * row_size,
                 scratch.get(heads.head_dim),
                 args.to.address() + move.to + half + block * row_size);
    }
  });
}

void PlainDevice::score_blocks(const ScoreBlocksArgs& args) {
  const AttentionArgs& means = args.means;
  const BlockPlaces& places = args.places;
  const int64_t row_size = means.heads.kv_row_size();
  threads_.for_each(places.num_lines(), [&](int64_t line, Scratch&) {
    const int64_t run = line / places.num_kv_heads, kv_head = line % places.num_kv_heads;
    const AttentionGroup& group = means.groups.address()[run];
    for (int32_t block = 0; block < places.num_candidates(run); ++block) {
      const AttentionPage& page = means.pages.address()[group.first_page + block / kPageTokens];
      const Bf16* key = means.kv.address() + page.offset +
                        kv_head * KvRows::paged({}, row_size).head_stride +
                        block % kPageTokens * row_size;
      args.scores.address()[line * places.line_size() + block] =
          static_cast<float>(score_mean(args, group, kv_head, key));
    }
  });
  find_best_blocks(args);
}

void PlainDevice::find_best_blocks(const ScoreBlocksArgs& args) {
  const BlockPlaces& places = args.places;
  for (int64_t line = 0; line < places.num_lines(); ++line) {
    float& best = args.best.address()[line] = 0;
    for (int32_t block = places.first_ranked();
         block < places.num_candidates(line / places.num_kv_heads); ++block)
      best = std::max(best, args.scores.address()[line * places.line_size() + block]);
  }
}

void PlainDevice::choose_blocks(const ChooseBlocksArgs& args) {
  const int32_t size = args.places.line_size();
  for (int64_t line = 0; line < args.places.num_lines(); ++line) {
    const std::span uses(args.uses.address() + line * size, size);
    const float least = args.least_score(line);
    for (int32_t block = 0; block < size; ++block) uses[block] = args.use_of(line, block, least);
    args.num_whole.address()[line] =
        static_cast<int32_t>(std::ranges::count(uses, BlockUse::whole));
  }
}

}  // namespace sfi::cpu
