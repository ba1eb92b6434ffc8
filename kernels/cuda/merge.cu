// Merging partial results: of one call's splits, and of other ranks. A warp takes one head.
// Also the form in which rows travel to other ranks.
#include "kernels/cuda/attention_splits.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarps = 4;

constexpr int kCombineWarps = 8;

struct CombineLaunch {
  SplitAttention attention;
  int query_warps;  // that divide one query's results, so that all are loaded at once
};

template <int kDim>
struct alignas(16) CombineRoom {
  float of_warps[kCombineWarps][HeadPartial::packed_size(kDim)];
};

template <int kDim>
__device__ void add_library(Merged<kDim>& merged, const LibraryWork& work, int run, int kv_head,
                            int query) {
  const LibraryShape& shape = work.shape;
  for (int entry = run * work.num_splits; entry < (run + 1) * work.num_splits; ++entry) {
    if (work.entries.num_tokens[shape.length_index(entry)] == 0) continue;
    const int64_t at =
        entry * shape.entry_queries() + kv_head * shape.run_queries() + query % shape.run_queries();
    merged.add(merged.own_of(work.entries.outputs + at * kDim), work.entries.lse[at]);
  }
}

// The grid is [queries * query_warps / kCombineWarps][KV heads][groups].
template <int kDim>
__global__ void combine_kernel(const __grid_constant__ CombineLaunch launch) {
  let_next_kernel_start();
  const SplitAttention& p = launch.attention;
  const auto group_index = static_cast<int>(blockIdx.z);
  const auto kv_head = static_cast<int>(blockIdx.y);
  const AttentionGroup group = p.args.groups.address()[group_index];
  const int query =
      (static_cast<int>(blockIdx.x) * kCombineWarps + warp_index()) / launch.query_warps;
  const int part = warp_index() % launch.query_warps;
  const bool has_query = query < p.num_queries(group);
  const SplitRange splits = has_query ? p.splits_of(group_index, query) : SplitRange{};
  const HeadPartial into = has_query ? p.partial(group, kv_head, query) : HeadPartial{};
  const int first = splits.count * part / launch.query_warps;
  const int count = splits.count * (part + 1) / launch.query_warps - first;
  const float* results = p.result(group, kv_head, query, splits.first + first);
  wait_for_earlier_kernels();

  Merged<kDim> merged;
  merged.add_results(results, count);
  auto& room = shared_memory<CombineRoom<kDim>>().of_warps;
  if (part > 0) merged.write(HeadPartial::packed(room[warp_index()], kDim));
  __syncthreads();  // the other warps' sums are there
  if (!has_query || part > 0) return;
  for (int other = 1; other < launch.query_warps; ++other)
    merged.add(HeadPartial::packed(room[warp_index() + other], kDim));
  if (p.args.merge) merged.add(into);
  if (const int run = p.library.run_of(group_index, group, query); run >= 0)
    add_library(merged, p.library, run, kv_head, query);
  merged.write(into);
}

struct MergeLaunch {
  HeadShape heads;
  const float* from;
  float* into;
};

// The grid is [rows][heads / kWarps].
__global__ void merge_kernel(MergeLaunch p) {
  const int64_t head = int64_t{blockIdx.y} * kWarps + warp_index();
  if (head >= p.heads.num_heads) return;
  const auto into = HeadPartial::of(p.heads, p.into, blockIdx.x, head);
  const float* other = p.from + (into.output - p.into);
  const float other_lse = p.from[into.lse - p.into];
  const float own_lse = *into.lse;
  const float share = other_lse == kMinusInfinity ? 0 : 1 / (1 + expf(own_lse - other_lse));
  for (int i = lane_index(); i < p.heads.head_dim; i += kWarpSize) {
    into.output[i] += share * (other[i] - into.output[i]);
  }
  into.set_lse(log_add(own_lse, other_lse));
}

constexpr int kPackThreads = 256;

// The grid is [rows][pieces of four values / kPackThreads].
template <bool kPacks>
__global__ void pack_kernel(PackArgs args) {
  const int64_t at = 4 * (int64_t{blockIdx.y} * kPackThreads + threadIdx.x);
  if (at >= args.rows.stride) return;
  auto& values = *reinterpret_cast<float4*>(row_of(args.rows, blockIdx.x) + at);
  std::byte* row = args.packed.address() + blockIdx.x * args.row_bytes();
  if (at < args.num_narrow) {
    auto& pairs = *reinterpret_cast<uint2*>(row + 2 * at);
    if constexpr (kPacks) {
      pairs = {pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
    } else {
      values = {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
    }
    return;
  }
  auto* wide = reinterpret_cast<float2*>(row + 4 * at - 2 * args.num_narrow);
  if constexpr (kPacks) {
    wide[0] = {values.x, values.y};
    wide[1] = {values.z, values.w};
  } else {
    values = {wide[0].x, wide[0].y, wide[1].x, wide[1].y};
  }
}

Grid pack_grid(const Rows& rows) { return {rows.count, ceil_div(rows.stride / 4, kPackThreads)}; }

}  // namespace

void pack(const Context& context, const PackArgs& args) {
  launch(context, pack_kernel<true>, pack_grid(args.rows), kPackThreads, 0, args);
}

void unpack(const Context& context, const PackArgs& args) {
  launch(context, pack_kernel<false>, pack_grid(args.rows), kPackThreads, 0, args);
}

void combine_splits(const Context& context, const SplitAttention& attention) {
  const AttentionArgs& args = attention.args;
  const int64_t usual_count = attention.decodes()
                                  ? ceil_div(attention.num_splits, args.groups.size())
                                  : attention.num_splits;
  const auto query_warps =
      std::min(static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(usual_count, 6))), kCombineWarps);
  with_head_size(args.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    launch_early(context, combine_kernel<kDim>,
                 {ceil_div(int64_t{attention.max_queries} * query_warps, kCombineWarps),
                  args.heads.num_kv_heads, args.groups.size()},
                 kCombineWarps * kWarpSize, sizeof(CombineRoom<kDim>), {attention, query_warps});
  });
}

void merge(const Context& context, const MergeArgs& call) {
  const auto& [heads, from, into] = call;
  launch(context, merge_kernel,
         {into.size() / partial_size(heads), ceil_div(heads.num_heads, kWarps)}, kWarps * kWarpSize,
         0, {heads, from.address(), into.address()});
}

}  // namespace sfi::cuda
