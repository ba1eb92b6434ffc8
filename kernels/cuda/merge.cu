// Merging partial results: of one call's splits, and of other ranks. A warp takes one head.
// Also the form in which rows travel to other ranks.
#include "kernels/cuda/attention_splits.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarps = 4;

struct HeadPartial {
  float* output;
  float* lse;

  __device__ HeadPartial(const HeadShape& heads, float* partials, int64_t row, int64_t head)
      : output(partials + row * partial_size(heads) + head * heads.head_dim),
        lse(partials + row * partial_size(heads) + heads.query_size() + head) {}

  // Every lane must have read the old value first.
  __device__ void set_lse(float value) const {
    __syncwarp();
    if (lane_index() == 0) *lse = value;
  }
};

// A sum of partial results for one head, of which a lane holds `kCount` channels.
template <int kCount>
struct Merged {
  struct alignas(kCount * sizeof(float)) Channels {
    float values[kCount];
  };

  float highest = kLowest;
  float weight = 0;
  Channels sums{};

  __device__ static Channels own_of(const float* output) {
    return reinterpret_cast<const Channels*>(output)[lane_index()];
  }

  __device__ static Channels own_of(const Bf16* output) {
    Channels own;
    SFI_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(output + lane_index() * kCount + i);
      own.values[i] = low_bf16(pair);
      own.values[i + 1] = high_bf16(pair);
    }
    return own;
  }

  __device__ void add(const Channels& output, float lse) {
    const float higher = fmaxf(highest, lse);
    const float kept = expf(highest - higher);
    const float share = expf(lse - higher);
    highest = higher;
    weight = weight * kept + share;
    SFI_UNROLL
    for (int i = 0; i < kCount; ++i)
      sums.values[i] = sums.values[i] * kept + output.values[i] * share;
  }

  // Several are loaded before any is added, since each load takes longer than all the arithmetic.
  __device__ void add_results(const float* results, int count, int stride) {
    constexpr int kAtOnce = 8;
    for (int first = 0; first < count; first += kAtOnce) {
      Channels outputs[kAtOnce] = {};
      float lse[kAtOnce] = {};
      SFI_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= count) continue;
        outputs[i] = own_of(results + (first + i) * stride);
        lse[i] = results[(first + i) * stride + kCount * kWarpSize];
      }
      SFI_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) add(outputs[i], lse[i]);
      }
    }
  }

  __device__ void add_library(const LibraryWork& work, int run, int kv_head, int query) {
    const LibraryShape& shape = work.shape;
    for (int entry = run * work.num_splits; entry < (run + 1) * work.num_splits; ++entry) {
      if (work.entries.num_tokens[shape.length_index(entry)] == 0) continue;
      const int64_t at = entry * shape.entry_queries() + kv_head * shape.run_queries() +
                         query % shape.run_queries();
      add(own_of(work.entries.outputs + at * kCount * kWarpSize), work.entries.lse[at]);
    }
  }

  __device__ void write(const HeadPartial& into) {
    SFI_UNROLL
    for (float& value : sums.values) value = weight == 0 ? 0 : value / weight;
    reinterpret_cast<Channels*>(into.output)[lane_index()] = sums;
    into.set_lse(highest + logf(weight));
  }
};

// The grid is [queries / kWarps][KV heads][groups].
template <int kDim>
__global__ void combine_kernel(const __grid_constant__ SplitAttention p) {
  let_next_kernel_start();
  const auto group_index = static_cast<int>(blockIdx.z);
  const auto kv_head = static_cast<int>(blockIdx.y);
  const AttentionGroup group = p.args.groups.address()[group_index];
  const int query = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  if (query >= p.num_queries(group)) {
    wait_for_earlier_kernels();
    return;
  }
  const SplitRange splits = p.splits_of(group_index, query);
  const HeadPartial into(p.args.heads, p.args.partials.address(), p.row(group, query).partial_index,
                         p.head(kv_head, query));
  wait_for_earlier_kernels();
  Merged<kDim / kWarpSize> merged;
  if (p.args.merge) merged.add(merged.own_of(into.output), *into.lse);
  merged.add_results(p.result(group, kv_head, query, splits.first), splits.count, p.result_size());
  if (const int run = p.library.run_of(group_index, group, query); run >= 0)
    merged.add_library(p.library, run, kv_head, query);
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
  const HeadPartial into(p.heads, p.into, blockIdx.x, head);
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
  launch_early(context,
               attention.args.heads.head_dim == 64 ? combine_kernel<64> : combine_kernel<128>,
               {ceil_div(attention.max_queries, kWarps), attention.args.heads.num_kv_heads,
                attention.args.groups.size()},
               kWarps * kWarpSize, 0, attention);
}

void merge(const Context& context, const MergeArgs& call) {
  const auto& [heads, from, into] = call;
  launch(context, merge_kernel,
         {into.size() / partial_size(heads), ceil_div(heads.num_heads, kWarps)}, kWarps * kWarpSize,
         0, {heads, from.address(), into.address()});
}

}  // namespace sfi::cuda
