// Arguments of attention and of the operations that write and move KV.
#pragma once

#include <cstdint>

#include "common/numbers.h"
#include "common/sizes.h"
#include "kernels/dense_ops.h"
#include "model/config.h"

namespace sfi {

inline constexpr int kPageTokens = 256;
inline constexpr int kBlockTokens = 64;  // that have a mean row, in a sketch or a sparse prefill
inline constexpr int kBlocksPerPage = kPageTokens / kBlockTokens;
inline constexpr int32_t kNoWindow = kMaxPositions;

// A buffer of KV rows, addressed by the offset of a row's key. Its value lies `value_offset`
// further, and the same token's next KV head `head_stride` further. Offsets count 16-bit words,
// whatever the KV's type, and `row_size` is HeadShape::kv_row_size.
struct KvRows {
  DeviceSpan<Bf16> data;
  int64_t value_offset = 0;
  int64_t head_stride = 0;

  // One layer of a page is [KV head][keys, values][token][row].
  static KvRows paged(DeviceSpan<Bf16> data, int64_t row_size) {
    return {data, kPageTokens * row_size, 2 * (kPageTokens * row_size)};
  }
  // Rows on their way between ranks are [key, value][row] each.
  static KvRows packed(DeviceSpan<Bf16> data, int64_t row_size) {
    return {data, row_size, 2 * row_size};
  }
};

// Applies the optional QK norms and RoPE to queries and keys, and stores keys and values.
struct RotateArgs {
  HeadShape heads;
  Rows projected;  // each row is its queries, keys and values
  const Norm* query_norm = nullptr;
  const Norm* key_norm = nullptr;
  DeviceSpan<const float> turns;  // from Device::rotary; empty if the layer does not rotate
  DeviceSpan<float> queries;      // written: [rows][heads][head_dim]
  KvRows kv;
  DeviceSpan<const int64_t> kv_offsets;  // [rows]: where in `kv` the first KV head goes
  DeviceSpan<const float> key_factors;   // [KV head][head_dim / 2], for int8: see int8_rows.h
  bool has_gates = false;  // whether each query head in `projected` is followed by a gate
  QueryGrowth growth;
  DeviceSpan<const int32_t> positions;  // [rows], unless the growth's rate is 0

  // The leading channels of a head that turn. Each of their first half pairs with one of the
  // second.
  constexpr int64_t num_turned() const { return turns.size() / projected.count; }
  // `head` counts the query heads, then the key heads, and then the value heads.
  constexpr int64_t column_of(int64_t head) const {
    return (head + (has_gates ? std::min<int64_t>(head, heads.num_heads) : 0)) * heads.head_dim;
  }
};

// Merges partial results of attention. Both are [rows][partial_size].
struct MergeArgs {
  HeadShape heads;
  DeviceSpan<const float> from;
  DeviceSpan<float> into;
};

struct KvMove {
  int64_t from, to;
};

// Copies one head's key and value for each move. No move reads what another writes.
struct CopyKvArgs {
  int64_t row_size = 0;
  KvRows from, to;
  DeviceSpan<const KvMove> moves;
};

// The floats in one row's partial attention result: each head's output, [heads][head_dim], and then
// each head's log-sum-exp. Over no tokens, these are 0 and minus infinity.
constexpr int64_t partial_size(const HeadShape& heads) {
  return round_up(heads.query_size() + heads.num_heads, 4);
}

struct AttentionPage {
  int64_t offset;  // of the page in AttentionArgs::kv; in bf16, a multiple of kPageTokens rows
  int32_t first_position;
  int32_t num_tokens;
  int32_t evidence_index;  // the page's index within its rows' evidence
};

// Where attention writes a row's evidence, the logits that the Selector reads. For one sequence and
// layer, evidence is [page][KV head][lines][kPageTokens]: a line of logits for each query head of
// each selecting row, then a line of squared key norms. Masked tokens' entries are undefined.
struct EvidencePlace {
  int64_t offset = -1;      // in AttentionArgs::evidence; negative if the row does not select
  int32_t first_line = 0;   // the row whose first line is 0 also writes the norms
  int32_t num_lines = 0;    // including the line of norms
  bool needs_norms = true;  // if false, the line of norms may be left undefined
};

struct AttentionRow {
  int64_t query_offset;   // in AttentionArgs::queries
  int32_t partial_index;  // in AttentionArgs::partials
  int32_t position;       // the row sees the tokens up to this position
  EvidencePlace evidence;
};

// Rows, from any sequences, that attend to the same pages.
struct AttentionGroup {
  static constexpr int32_t kMaxTailRows = 64;

  int32_t first_row, num_rows;
  int32_t first_page, num_pages;

  // A group with more rows than any tail belongs to a prefill, and a back end may process it in
  // runs of kPageTokens rows. Returns the number of runs, or 0 for a smaller group.
  constexpr int32_t num_runs() const {
    return num_rows > kMaxTailRows ? (num_rows + kPageTokens - 1) / kPageTokens : 0;
  }
};

// Upper bounds on the tables' contents, so that a GPU launch can be sized without reading them.
struct AttentionBounds {
  int32_t group_rows = 0;
  int32_t group_pages = 0;
  int32_t num_runs = 0;  // of all groups together
};

enum class BlockUse : uint8_t { unseen, whole, mean };

// Which tokens a sparse prefill's attention takes: see sparse_ops.h. Each group is then one run of
// kPageTokens rows, and no row selects.
struct BlockChoice {
  static constexpr float kLogBlockTokens = 4.15888308F;

  DeviceSpan<const BlockUse> uses;  // [runs][KV heads][line_size]; if empty, it takes all tokens
  int32_t line_size = 0;            // a multiple of kBlockTokens
  // If set, the pages are summaries. It takes the mean rows of the blocks that are used so, and
  // each counts as kBlockTokens tokens. Otherwise it takes the blocks that are used whole.
  bool of_means = false;

  // The uses of the page's blocks, or for a summary those of its tokens.
  constexpr const BlockUse* of(const AttentionGroup& group, int64_t kv_head, int64_t num_kv_heads,
                               int32_t evidence_index) const {
    return uses.address() + (group.first_row / kPageTokens * num_kv_heads + kv_head) * line_size +
           int64_t{evidence_index} * (of_means ? kPageTokens : kBlocksPerPage);
  }
  constexpr bool skips_blocks() const { return !uses.empty() && !of_means; }
  constexpr bool weighs_means() const { return !uses.empty() && of_means; }
};

// Causal attention of groups of rows over paged KV. A row may be in at most one group of a call.
struct AttentionArgs {
  HeadShape heads;
  DeviceSpan<const float> queries;
  DeviceSpan<const Bf16> kv;
  DeviceSpan<const AttentionGroup> groups;
  DeviceSpan<const AttentionRow> rows;
  DeviceSpan<const AttentionPage> pages;
  AttentionBounds bounds;
  DeviceSpan<float> partials;  // [rows][partial_size]
  bool merge = false;          // whether `partials` already holds results over other pages
  DeviceSpan<float> evidence;
  float scale = 0;  // positive: a logit is this times the product of a query and a key
  // A row sees at most this many positions, its own included. With a window, no row selects.
  int32_t window = kNoWindow;
  BlockChoice choice;
  bool needs_outputs = true;  // if false, it need write only each log-sum-exp, and does not merge
};

}  // namespace sfi
