// A sparse prefill's mean rows, and its choice of blocks.
#include "kernels/cuda/attention_tiles.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarps = 2 * kBlocksPerPage;
constexpr int kThreads = kWarps * kWarpSize;

// The grid is [moves][KV heads]. A warp takes the keys or the values of one block.
template <KvType kType, int kDim>
__global__ void summarize_kernel(const __grid_constant__ SummarizeArgs args) {
  constexpr int kCount = kDim / kWarpSize;
  constexpr int kRowSize = Stages<kType, kDim, kThreads>::kRowSize;
  const KvMove move = args.moves.address()[blockIdx.x];
  const int block = warp_index() / 2;
  const int first_row = (2 * static_cast<int>(blockIdx.y) + warp_index() % 2) * kPageTokens;
  WarpRow<kCount> mean = {};
  SFI_UNROLL_4
  for (int token = 0; token < kBlockTokens; ++token) {
    const Bf16* row =
        args.from.address() + move.from + (first_row + block * kBlockTokens + token) * kRowSize;
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j)
      mean[j] += stored_element<kType, kDim>(row, channel_of(j)) / kBlockTokens;
  }
  Bf16* to = args.to.address() + move.to + (first_row + block) * kRowSize;
  if constexpr (kType == KvType::int8) {
    store_int8(mean, 0, to);
  } else {
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j)
      to[channel_of(j)] = {static_cast<uint16_t>(pack_bf16(mean[j], 0))};
  }
}

struct ScoreBlocksLaunch {
  ScoreBlocksArgs args;
  SplitAttention attention;  // of `args.means`
};

template <KvType kType, int kDim>
struct ScoreRoom {
  Stages<kType, kDim, kThreads> stages;
  float of_warps[kWarps][kTileTokens];
};

// Adds the squares of the weights that 16 queries give to the tile's keys.
template <int kDim>
__device__ void add_weights(const ScoreBlocksLaunch& p, const QuerySlice& slice, int first,
                            Tile<kDim>& keys, float (&sums)[kTileTokens / 8][2]) {
  WarpQueries<kDim> warp(p.attention, slice, first);
  warp.load();
  float logits[kTileTokens / 8][4] = {};
  SFI_UNROLL
  for (int step = 0; step < WarpQueries<kDim>::kSteps; ++step)
    add_logits(logits, warp.queries[step], keys, 0, step);
  SFI_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = warp.query_of(first, half);
    const float lse =
        p.args.lse_of(p.attention.row(slice.group, query), p.attention.head(slice.kv_head, query));
    SFI_UNROLL
    for (int i = 0; i < kTileTokens / 4; ++i)
      sums[i / 2][i % 2] +=
          quick_exp(2 * (logits[i / 2][2 * half + i % 2] * p.args.means.scale - lse));
  }
}

// The grid is [tiles of candidates][KV heads][runs]. The warps divide the run's queries.
template <KvType kType, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    score_blocks_kernel(const __grid_constant__ ScoreBlocksLaunch p) {
  const AttentionArgs& means = p.args.means;
  const BlockPlaces& places = p.args.places;
  const int first_block = static_cast<int>(blockIdx.x) * kTileTokens;
  const int count = Min()(places.num_candidates(blockIdx.z) - first_block, kTileTokens);
  if (count <= 0) return;
  const AttentionGroup group = means.groups.address()[blockIdx.z];
  const QuerySlice slice{group, static_cast<int>(blockIdx.y), 0, p.attention.num_queries(group)};
  auto& room = shared_memory<ScoreRoom<kType, kDim>>();
  room.stages.start_copy(
      0,
      means.kv.address() +
          means.pages.address()[group.first_page + first_block / kPageTokens].offset +
          (slice.kv_head * 2 * kPageTokens + first_block % kPageTokens) * room.stages.kRowSize,
      count);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();  // everyone's copies have landed
  room.stages.widen(0);

  float sums[kTileTokens / 8][2] = {};
  SFI_NO_UNROLL
  for (int first = warp_index() * kWarpQueries; first < slice.end; first += kWarps * kWarpQueries)
    add_weights(p, slice, first, room.stages.tiles(0).keys, sums);
  SFI_UNROLL
  for (int i = 0; i < kTileTokens / 4; ++i) {
    float sum = sums[i / 2][i % 2];
    SFI_UNROLL
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (lane_index() < 4) room.of_warps[warp_index()][i / 2 * 8 + 2 * lane_index() + i % 2] = sum;
  }
  __syncthreads();  // every warp's sums are there
  if (thread_index() >= count) return;
  float score = 0;
  for (const auto& of_warp : room.of_warps) score += of_warp[thread_index()];
  const int64_t line = int64_t{blockIdx.z} * places.num_kv_heads + slice.kv_head;
  p.args.scores.address()[line * places.line_size() + first_block + thread_index()] = score;
}

// The grid of this kernel and the next is [lines].
__global__ void best_block_kernel(const __grid_constant__ ScoreBlocksArgs args) {
  const BlockPlaces& places = args.places;
  const float* scores = args.scores.address() + int64_t{blockIdx.x} * places.line_size();
  float best = 0;
  for (int block = places.first_ranked() + thread_index();
       block < places.num_candidates(blockIdx.x / places.num_kv_heads); block += kThreads)
    best = fmaxf(best, scores[block]);
  best = block_reduce(best, Max(), shared_memory<ReduceRoom>());
  if (thread_index() == 0) args.best.address()[blockIdx.x] = best;
}

__global__ void choose_blocks_kernel(const __grid_constant__ ChooseBlocksArgs args) {
  const int size = args.places.line_size();
  const float least = args.least_score(blockIdx.x);
  int count = 0;
  for (int block = thread_index(); block < size; block += kThreads) {
    const BlockUse use = args.use_of(blockIdx.x, block, least);
    args.uses.address()[int64_t{blockIdx.x} * size + block] = use;
    count += int{use == BlockUse::whole};
  }
  count = block_reduce(count, Add(), shared_memory<ReduceRoom>());
  if (thread_index() == 0) args.num_whole.address()[blockIdx.x] = count;
}

template <KvType kType, int kDim>
void score_blocks_with(const Context& context, const ScoreBlocksArgs& args) {
  const BlockPlaces& places = args.places;
  launch(context, score_blocks_kernel<kType, kDim>,
         {places.line_size() / kTileTokens, places.num_kv_heads, places.num_runs}, kThreads,
         sizeof(ScoreRoom<kType, kDim>), {args, {args.means, GroupKind::prefill}});
}

}  // namespace

void summarize(const Context& context, const SummarizeArgs& args) {
  with_head_size(args.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    launch(context,
           args.heads.kv_type == KvType::int8 ? summarize_kernel<KvType::int8, kDim>
                                              : summarize_kernel<KvType::bf16, kDim>,
           {args.moves.size(), args.heads.num_kv_heads}, kThreads, 0, args);
  });
}

void score_blocks(const Context& context, const ScoreBlocksArgs& args) {
  with_head_size(args.means.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    (args.means.heads.kv_type == KvType::int8
         ? score_blocks_with<KvType::int8, kDim>
         : score_blocks_with<KvType::bf16, kDim>)(context, args);
  });
  launch(context, best_block_kernel, {args.places.num_lines()}, kThreads, sizeof(ReduceRoom), args);
}

void choose_blocks(const Context& context, const ChooseBlocksArgs& args) {
  launch(context, choose_blocks_kernel, {args.places.num_lines()}, kThreads, sizeof(ReduceRoom),
         args);
}

}  // namespace sfi::cuda
