// How attention is cut between blocks, and where their results wait to be combined.
#pragma once

#include "kernels/cuda/library_attention.h"
#include "kernels/cuda/partials.cuh"

namespace sfi::cuda {

// A "query" is one head of one row; a group's queries for a KV head are numbered row by row. A
// block of four warps takes up to this many, and one of eight warps twice as many.
inline constexpr int kMaxDecodeQueries = 64;
inline constexpr int kPrefillQueries = 128;
inline constexpr int kTileTokens = 64;
inline constexpr int kTilesPerPage = kPageTokens / kTileTokens;

// Each kind of group has a launch of its own, so that a few rows over a long context fill the GPU
// even beside a prefill.
enum class GroupKind : uint8_t { few_queries, long_tail, prefill };

// Results that follow each other in a query's list.
struct SplitRange {
  int first, count;
};

// A block's queries of one group.
struct QuerySlice {
  AttentionGroup group;
  int kv_head;
  int first, end;
};

// What a block does for one group: the tiles [first, end), for its result number `split`.
struct Share {
  QuerySlice queries;
  int first, end;
  int split;
};

// The prefill kernel cuts every group's pages into `num_splits` parts. The decode kernel lays all
// its groups' tiles end to end, and gives an equal share to each of `num_splits` blocks, so that
// long and short sequences together fill the GPU. The device works those shares out, since one
// recording serves tables of any contents. It does so for each slice of kPrefillQueries queries.
struct SplitAttention {
  AttentionArgs args;
  GroupKind kind;
  int max_queries;  // of any group that this launch takes
  int num_splits;
  float* results;  // packed; null if the kernel writes the partials itself
  LibraryWork library;
  float mean_offset = 0;  // to a mean row's logit before it is scaled: see BlockChoice

  constexpr bool decodes() const { return kind != GroupKind::prefill; }

  // Zero for a group that belongs to another launch.
  __device__ int num_queries(const AttentionGroup& group) const {
    const int count = group.num_rows * args.heads.group_size();
    const GroupKind short_kind =
        count <= kMaxDecodeQueries ? GroupKind::few_queries : GroupKind::long_tail;
    return (group.num_runs() > 0 ? GroupKind::prefill : short_kind) == kind ? count : 0;
  }

  // For the slice that starts at `first_query`. Zero past the last group too.
  __device__ int num_tiles(int group_index, int first_query) const {
    if (group_index >= args.groups.size()) return 0;
    const AttentionGroup& group = args.groups.address()[group_index];
    return num_queries(group) > first_query ? group.num_pages * kTilesPerPage : 0;
  }

  // A whole warp calls each function from here to `needs_norms`.
  __device__ int tiles_before(int group_index, int first_query) const {
    int count = 0;
    for (int index = lane_index(); index < group_index; index += kWarpSize)
      count += num_tiles(index, first_query);
    return warp_reduce(count, Add());
  }

  __device__ int tiles_per_block(int first_query) const {
    const int all = tiles_before(static_cast<int>(args.groups.size()), first_query);
    return Max()((all + num_splits - 1) / num_splits, 1);
  }

  // A decode block's result for a group is numbered by the sum of their indexes, which no other
  // pair that meets can have.
  __device__ SplitRange splits_of(int group_index, int query) const {
    if (!decodes()) return {0, num_splits};
    const int first_query = query / kPrefillQueries * kPrefillQueries;
    const int before = tiles_before(group_index, first_query);
    const int each = tiles_per_block(first_query);
    const int own = num_tiles(group_index, first_query);
    return {before / each + group_index,
            own == 0 ? 0 : (before + own - 1) / each - before / each + 1};
  }

  // How many groups end at or before `tile`, when all groups' tiles lie end to end.
  __device__ int count_groups_before(int tile, int first_query) const {
    int count = 0;
    for (int first = 0, passed = 0; first < args.groups.size() && passed <= tile;
         first += kWarpSize) {
      const int own = num_tiles(first + lane_index(), first_query);
      const Scanned<int> tiles = warp_scan(own, 0, Add());
      count += __popc(__ballot_sync(kWholeWarp, passed + tiles.before + own <= tile));
      passed += tiles.total;
    }
    return count;
  }

  // For one block of a decode kernel.
  template <int kQueries, typename Visit>
  __device__ void for_each_share(int kv_head, int block, int slice, Visit visit) const {
    const int first_query = kQueries == kPrefillQueries ? slice * kQueries : 0;
    int left = tiles_per_block(first_query);
    int index = count_groups_before(block * left, first_query);
    int first = block * left - tiles_before(index, first_query);
    for (; left > 0 && index < args.groups.size(); ++index, first = 0) {
      const int count = Min()(num_tiles(index, first_query) - first, left);
      if (count == 0) continue;
      const AttentionGroup group = args.groups.address()[index];
      visit(Share{{group, kv_head, first_query, Min()(num_queries(group), first_query + kQueries)},
                  first,
                  first + count,
                  block + index});
      left -= count;
    }
  }

  // `block` counts the splits of each slice in turn. The share may have no queries.
  __device__ Share prefill_share(int kv_head, int block, int group_index) const {
    const AttentionGroup group = args.groups.address()[group_index];
    const int first_query = block / num_splits * kPrefillQueries;
    const int end_query = Min()(num_queries(group), first_query + kPrefillQueries);
    const int run = first_query < end_query ? library.run_of(group_index, group, first_query) : -1;
    const int first = run < 0 ? 0 : library.runs[run].num_pages * kTilesPerPage;
    const int count = group.num_pages * kTilesPerPage - first;
    const int split = block % num_splits;
    return {{group, kv_head, first_query, end_query},
            first + count * split / num_splits,
            first + count * (split + 1) / num_splits,
            split};
  }

  __device__ int last_position(const QuerySlice& slice) const {
    int last = -1;
    for (int query = slice.first + lane_index(); query < slice.end; query += kWarpSize)
      last = Max()(last, row(slice.group, query).position);
    return warp_reduce(last, Max());
  }

  __device__ bool needs_norms(const QuerySlice& slice) const {
    bool needs = false;
    for (int query = slice.first + lane_index(); query < slice.end; query += kWarpSize) {
      const EvidencePlace& place = row(slice.group, query).evidence;
      needs |= place.offset >= 0 && place.needs_norms;
    }
    return __ballot_sync(kWholeWarp, needs) != 0;
  }

  __device__ const AttentionRow& row(const AttentionGroup& group, int query) const {
    return args.rows.address()[group.first_row + query / args.heads.group_size()];
  }

  __device__ int head(int kv_head, int query) const {
    return kv_head * args.heads.group_size() + query % args.heads.group_size();
  }

  __device__ HeadPartial partial(const AttentionGroup& group, int kv_head, int query) const {
    return HeadPartial::of(args.heads, args.partials.address(), row(group, query).partial_index,
                           head(kv_head, query));
  }

  int64_t num_unsplit_blocks() const {
    return ceil_div(args.rows.size() * args.heads.group_size(), kPrefillQueries) *
           args.heads.num_kv_heads;
  }

  constexpr int result_size() const { return HeadPartial::packed_size(args.heads.head_dim); }
  constexpr int64_t results_per_query() const {
    return num_splits + (decodes() ? args.groups.size() : 0);
  }

  __device__ float* result(const AttentionGroup& group, int kv_head, int query, int split) const {
    const int64_t first = decodes() ? 0 : int64_t{group.first_row} * args.heads.group_size();
    const int64_t list = (first + query) * args.heads.num_kv_heads + kv_head;
    return results + (list * results_per_query() + split) * result_size();
  }

  int64_t results_size() const {
    const int64_t queries = decodes() ? max_queries : args.rows.size() * args.heads.group_size();
    return queries * args.heads.num_kv_heads * results_per_query() * result_size();
  }
};

// Merges each query's results and the library's, in a fixed order, into its partial result.
void combine_splits(const Context& context, const SplitAttention& attention);

// For bf16 KV and any kind but `few_queries`. It chooses the splits, and combines them.
void attend_on_hopper(const Context& context, const SplitAttention& attention);

}  // namespace sfi::cuda
