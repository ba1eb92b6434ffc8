// Flash attention over pages, on tensor cores.
//
// A block streams tiles of 64 keys and values through swizzled shared memory, two stages deep, past
// queries that stay in registers, 16 to a warp. For prefill, a block has eight warps with queries
// of their own. For decoding and for checking drafts it has four, and where a group has too few
// queries for them, they divide the tokens instead. attention_splits.cuh says what each block
// takes. On Hopper, hopper_attention.cu takes the groups with more queries than four warps hold,
// unless they are of a sparse prefill.
#include "kernels/cuda/attention_tiles.cuh"

namespace sfi::cuda {
namespace {

// With a BlockChoice, a call takes either whole blocks or mean rows.
template <KvType kType, int kHeadDim, int kBlockQueries, BlockUse kTaken = BlockUse::unseen>
struct Shape {
  static constexpr bool kSkipsBlocks = kTaken == BlockUse::whole;
  static constexpr bool kWeighsMeans = kTaken == BlockUse::mean;
  static constexpr bool kChooses = kSkipsBlocks || kWeighsMeans;
  static constexpr int kDim = kHeadDim;
  static constexpr int kQueries = kBlockQueries;
  static constexpr int kWarps = kQueries <= kMaxDecodeQueries ? 4 : 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTokenParts = kWarps * kWarpQueries / kQueries;
  static constexpr int kWarpTokens = kTileTokens / kTokenParts;
  // Tokens whose logits are in registers at once; with a larger head, a whole tile's would spill.
  static constexpr int kPassTokens =
      kDim == 256 ? 16 : kWarpTokens / (kTokenParts == 1 && kDim == 128 ? 2 : 1);
  // With a head of 256 the queries would spill, so 32 KiB of them stay in shared memory.
  static constexpr int kSharedSteps = kDim == 256 ? 64 / kWarps : 0;
  using KvStages = Stages<kType, kDim, kThreads>;
};

template <typename S>
union Shared {
  typename S::KvStages stages;
  // At the end, the results of warps that divided the tokens.
  float parts[S::kTokenParts == 1 ? 1 : S::kQueries][S::kTokenParts]
             [HeadPartial::packed_size(S::kDim)];
};

// It follows `Shared`. Each thread has its own part of the queries there.
template <typename S>
constexpr size_t kQueriesOffset = (sizeof(Shared<S>) + 15) / 16 * 16;
template <typename S>
constexpr size_t kSharedBytes = kQueriesOffset<S> + sizeof(uint4) * S::kSharedSteps * S::kThreads;

struct TileInfo {
  const Bf16* keys;
  Columns columns;  // they end at the last token that some query of the block sees
};

template <typename S>
class Block {
 public:
  __device__ Block(const SplitAttention& p, const Share& share)
      : p_(p),
        share_(share),
        last_position_(p.last_position(share.queries)),
        writes_norms_(!S::kChooses && p.needs_norms(share.queries) &&
                      warp_index() < S::kTokenParts),
        warp_(p, share.queries, share.queries.first + first_local_query()) {}

  __device__ void run() {
    if (!S::kChooses && share_.first + thread_index() < share_.end &&
        thread_index() < kPrefetchedTiles)
      prefetch(tile_info(share_.first + thread_index()));
    wait_for_earlier_kernels();
    Turn turn{first_taken(share_.first)};
    if (turn.tile < share_.end) start_copy(turn);
    warp_.load();
    SFI_UNROLL
    for (int step = 0; step < S::kSharedSteps; ++step) {
      const uint32_t(&own)[4] = warp_.queries[step];
      shared_queries(step) = {own[0], own[1], own[2], own[3]};
    }
    while (turn.tile < share_.end) {
      const Turn next{first_taken(turn.tile + 1), !turn.is_odd};
      wait_for_copies<0>();
      __syncthreads();  // everyone's copies have landed, and everyone has left the other stage
      if (next.tile < share_.end) start_copy(next);
      add_tile(turn);
      turn = next;
    }
    write_results();
  }

 private:
  // In a fast step these are all of a block's tiles, and they arrive during the product before.
  static constexpr int kPrefetchedTiles = 4;
  static constexpr int kSteps = WarpQueries<S::kDim>::kSteps;

  struct Turn {
    int tile;
    bool is_odd = false;  // among the tiles that are taken

    __device__ int stage() const { return S::kSkipsBlocks ? int{is_odd} : tile; }
  };

  __device__ static Shared<S>& shared() { return shared_memory<Shared<S>>(); }
  __device__ static uint4& shared_queries(int step) {
    return (&shared_memory<uint4>())[kQueriesOffset<S> / sizeof(uint4) + step * S::kThreads +
                                     thread_index()];
  }
  __device__ static int first_token() { return warp_index() % S::kTokenParts * S::kWarpTokens; }
  __device__ static int first_local_query() { return warp_index() / S::kTokenParts * kWarpQueries; }

  __device__ const AttentionPage& page_of(int tile) const {
    return p_.args.pages.address()[share_.queries.group.first_page + tile / kTilesPerPage];
  }

  __device__ const BlockUse* uses_of(int evidence_index) const {
    return p_.args.choice.of(share_.queries.group, share_.queries.kv_head,
                             p_.args.heads.num_kv_heads, evidence_index);
  }

  // The first tile from `tile` on that the choice does not skip. Each lane looks at one.
  __device__ int first_taken(int tile) const {
    for (; S::kSkipsBlocks && tile < share_.end; tile += kWarpSize) {
      const int own = tile + lane_index();
      const unsigned taken =
          __ballot_sync(kWholeWarp, own < share_.end &&
                                        uses_of(page_of(own).evidence_index)[own % kTilesPerPage] ==
                                            BlockUse::whole);
      if (taken != 0) return tile + __popc((taken - 1) & ~taken);
    }
    return tile;
  }

  template <int kOctets>
  __device__ void weigh_means(float (&logits)[kOctets][4], const Columns& columns) const {
    const BlockUse* uses =
        uses_of(columns.evidence_index) + columns.first_token + lane_index() % 4 * 2;
    SFI_UNROLL
    for (int i = 0; i < 4 * kOctets; ++i)
      logits[i / 4][i % 4] +=
          uses[i / 4 * 8 + i % 2] == BlockUse::mean ? p_.mean_offset : kMinusInfinity;
  }

  __device__ TileInfo tile_info(int tile) const {
    const AttentionPage& page = page_of(tile);
    const int first = tile % kTilesPerPage * kTileTokens;
    const int count = Min()(last_position_ + 1 - page.first_position, page.num_tokens) - first;
    return {
        p_.args.kv.address() + page.offset +
            (share_.queries.kv_head * 2 * kPageTokens + first) * S::KvStages::kRowSize,
        {first, page.first_position + first, 0, Min()(count, kTileTokens), page.evidence_index}};
  }

  __device__ static void prefetch(const TileInfo& info) {
    constexpr int kBytes = kTileTokens * S::KvStages::kRowSize * sizeof(Bf16);
    if (info.columns.end <= 0) return;
    prefetch_to_l2(info.keys, kBytes);
    prefetch_to_l2(info.keys + kPageTokens * S::KvStages::kRowSize, kBytes);
  }

  __device__ void start_copy(const Turn& turn) {
    const TileInfo info = tile_info(turn.tile);
    if (info.columns.end <= 0) return;
    shared().stages.start_copy(turn.stage(), info.keys, info.columns.end);
    commit_copies();
  }

  __device__ void add_tile(const Turn& turn) {
    const Columns all = tile_info(turn.tile).columns;
    if (all.end > 0) shared().stages.widen(turn.stage());
    if (all.end <= first_token()) return;
    for (int token = first_token() + lane_index();
         writes_norms_ && token < first_token() + S::kWarpTokens; token += kWarpSize) {
      write_norm(p_, share_.queries, all.evidence_index, all.first_token + token,
                 shared().stages.squared_norm(turn.stage(), token));
    }
    SFI_NO_UNROLL
    for (int pass = 0; pass < S::kWarpTokens / S::kPassTokens; ++pass) {
      const int first = first_token() + pass * S::kPassTokens;
      add_tokens(shared().stages.tiles(turn.stage()), first,
                 {all.first_token + first, all.first_position + first, 0, all.end - first,
                  all.evidence_index});
    }
  }

  __device__ void add_tokens(TilePair<S::kDim>& stage, int first, const Columns& columns) {
    const int lane = lane_index();

    float logits[S::kPassTokens / 8][4] = {};
    SFI_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t(&held)[4] = warp_.queries[step];
      const uint4 words =
          step < S::kSharedSteps ? shared_queries(step) : uint4{held[0], held[1], held[2], held[3]};
      const uint32_t queries[4] = {words.x, words.y, words.z, words.w};
      add_logits(logits, queries, stage.keys, first, step);
    }

    if constexpr (S::kWeighsMeans) weigh_means(logits, columns);
    warp_.template weigh<!S::kChooses>(logits, columns);
    warp_.shrink_output();
    uint32_t weights[S::kPassTokens / 16][4];
    pack_weights(logits, weights);

    SFI_UNROLL
    for (int n = 0; n < S::kPassTokens / 16; ++n) {
      SFI_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        uint32_t values[4];
        load_matrices<true>(values,
                            stage.values.at(first + n * 16 + lane % 16, 2 * step + lane / 16));
        mma(warp_.output[2 * step], weights[n], values[0], values[1]);
        mma(warp_.output[2 * step + 1], weights[n], values[2], values[3]);
      }
    }
  }

  __device__ HeadPartial result_of(int local) const {
    const QuerySlice& slice = share_.queries;
    if (slice.first + local >= slice.end) return {};
    return HeadPartial::packed(
        p_.result(slice.group, slice.kv_head, slice.first + local, share_.split), S::kDim);
  }

  __device__ static HeadPartial part_of(int local, int part) {
    return HeadPartial::packed(shared().parts[local][part], S::kDim);
  }

  __device__ void write_results() {
    const int upper = warp_.query_of(first_local_query(), 0);
    const int lower = warp_.query_of(first_local_query(), 1);
    if constexpr (S::kTokenParts == 1) {
      warp_.template write_row<0>(result_of(upper));
      warp_.template write_row<1>(result_of(lower));
    } else {
      __syncthreads();  // the tiles' memory is free
      warp_.template write_row<0>(part_of(upper, warp_index() % S::kTokenParts));
      warp_.template write_row<1>(part_of(lower, warp_index() % S::kTokenParts));
      __syncthreads();
      for (int local = warp_index(); local < share_.queries.end - share_.queries.first;
           local += S::kWarps) {
        Merged<S::kDim> merged;
        SFI_UNROLL
        for (int part = 0; part < S::kTokenParts; ++part) merged.add(part_of(local, part));
        merged.write(result_of(local));
      }
    }
  }

  const SplitAttention& p_;
  const Share share_;
  const int last_position_;
  const bool writes_norms_;
  WarpQueries<S::kDim> warp_;
};

// The grid is [slices of queries * splits][KV heads][groups].
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    prefill_attention_kernel(const __grid_constant__ SplitAttention p) {
  const Share share = p.prefill_share(static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x),
                                      static_cast<int>(blockIdx.z));
  if (share.queries.first < share.queries.end) Block<S>(p, share).run();
}

// The grid is [splits][KV heads][slices of queries].
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    decode_attention_kernel(const __grid_constant__ SplitAttention p) {
  let_next_kernel_start();
  p.for_each_share<S::kQueries>(static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x),
                                static_cast<int>(blockIdx.z), [&](const Share& share) {
                                  Block<S>(p, share).run();
                                  __syncthreads();  // the next group may use the shared memory
                                });
  wait_for_earlier_kernels();
}

template <typename S>
void prefill(const Context& context, const AttentionArgs& args, LibraryAttention* library) {
  SplitAttention p{args, GroupKind::prefill, args.bounds.group_rows * args.heads.group_size()};
  p.mean_offset = BlockChoice::kLogBlockTokens / args.scale;
  if (library != nullptr) p.library = library->start(context, args);
  p.num_splits = static_cast<int>(
      std::clamp<int64_t>(int64_t{2} * context.num_multiprocessors / p.num_unsplit_blocks(), 1,
                          std::max<int64_t>(int64_t{args.bounds.group_pages} * kTilesPerPage, 1)));
  p.results = context.scratch_for<float>(p.results_size());
  launch(context, prefill_attention_kernel<S>,
         {ceil_div(p.max_queries, S::kQueries) * p.num_splits, args.heads.num_kv_heads,
          args.groups.size()},
         S::kThreads, kSharedBytes<S>, p);
  combine_splits(context, p);
}

template <typename S>
void decode(const Context& context, const AttentionArgs& args, int max_queries) {
  constexpr bool kIsLong = S::kQueries == kPrefillQueries;
  constexpr int kBlocksPerMultiprocessor = kIsLong || S::kDim == 256 ? 1 : 2;
  SplitAttention p{
      args, kIsLong ? GroupKind::long_tail : GroupKind::few_queries, max_queries,
      std::max(kBlocksPerMultiprocessor * context.num_multiprocessors / args.heads.num_kv_heads,
               1)};
  p.results = context.scratch_for<float>(p.results_size());
  launch_early(context, decode_attention_kernel<S>,
               {p.num_splits, args.heads.num_kv_heads, ceil_div(max_queries, S::kQueries)},
               S::kThreads, kSharedBytes<S>, p);
  combine_splits(context, p);
}

template <KvType kType, int kDim>
void attend_with(const Context& context, const AttentionArgs& args, LibraryAttention* library) {
  if (!args.choice.uses.empty()) {
    (args.choice.of_means
         ? prefill<Shape<kType, kDim, kPrefillQueries, BlockUse::mean>>
         : prefill<Shape<kType, kDim, kPrefillQueries, BlockUse::whole>>)(context, args, nullptr);
    return;
  }
  const int most = args.bounds.group_rows * args.heads.group_size();
  const int longest_tail =
      std::min(args.bounds.group_rows, AttentionGroup::kMaxTailRows) * args.heads.group_size();
  const bool is_alone = args.groups.size() == 1;
  const bool is_for_hopper = context.is_hopper && kType == KvType::bf16 && kDim <= 128;
  if (args.bounds.group_rows > AttentionGroup::kMaxTailRows) {
    if (is_for_hopper) {
      attend_on_hopper(context, {args, GroupKind::prefill, most});
    } else {
      prefill<Shape<kType, kDim, kPrefillQueries>>(context, args, library);
    }
    if (is_alone) return;
  }
  if (longest_tail > kMaxDecodeQueries) {
    if (is_for_hopper) {
      attend_on_hopper(context, {args, GroupKind::long_tail, longest_tail});
    } else {
      decode<Shape<kType, kDim, kPrefillQueries>>(context, args, longest_tail);
    }
    if (is_alone) return;
  }
  if (most <= kWarpQueries) {
    decode<Shape<kType, kDim, kWarpQueries>>(context, args, most);
  } else if (most <= 2 * kWarpQueries) {
    decode<Shape<kType, kDim, 2 * kWarpQueries>>(context, args, most);
  } else {
    decode<Shape<kType, kDim, kMaxDecodeQueries>>(context, args, std::min(most, kMaxDecodeQueries));
  }
}

}  // namespace

void attend(const Context& context, const AttentionArgs& args) {
  const bool suits_library =
      context.library != nullptr && context.library->is_for(args.heads) && args.window == kNoWindow;
  if (args.groups.empty()) return;
  with_head_size(args.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    (args.heads.kv_type == KvType::int8
         ? attend_with<KvType::int8, kDim>
         : attend_with<KvType::bf16, kDim>)(context, args,
                                            suits_library ? context.library : nullptr);
  });
}

}  // namespace sfi::cuda
