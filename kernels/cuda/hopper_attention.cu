// Flash attention on Hopper, for groups with many queries over bf16 KV.
//
// A block has three warpgroups. One has the accelerator copy tiles of 128 tokens into a ring of
// stages. The other two have 64 queries each. A stage holds a tile's keys and the values of the
// tile before, since those two products are started together.
#include <ranges>

#include "kernels/cuda/warp_queries.cuh"
#include "kernels/cuda/warpgroup.cuh"

namespace sfi::cuda {
namespace {

constexpr int kTokens = 2 * kTileTokens;
constexpr int kRingStages = 3;
constexpr int kGroupWarps = 4;
constexpr int kQueryWarps = kPrefillQueries / kWarpQueries;
constexpr int kThreads = (kQueryWarps + kGroupWarps) * kWarpSize;

struct HopperLaunch {
  SlabSource<kTokens> kv;
  SplitAttention attention;
};

template <int kDim>
struct Ring {
  static constexpr int kSlabs = kDim / Slab<kTokens>::kChannels;

  Slab<kTokens> keys[kRingStages][kSlabs], values[kRingStages][kSlabs];
  Columns columns[kRingStages];  // of the keys. None of them count after a share's last tile.
  SharedBarrier filled[kRingStages], freed[kRingStages];
};

// A place in the ring, and how often it has been passed.
struct Cursor {
  int stage = 0, lap = 0;

  __device__ void advance() {
    if (++stage < kRingStages) return;
    stage = 0;
    ++lap;
  }
};

// Calls `visit(page, first token, count)` for the tiles of which some query sees any.
template <typename Visit>
__device__ void for_each_tile(const SplitAttention& p, const Share& share, Visit visit) {
  const int last_position = p.last_position(share.queries);
  for (int tile = (share.first + 1) / 2; tile < (share.end + 1) / 2; ++tile) {
    const AttentionPage& page = p.args.pages.address()[share.queries.group.first_page + tile / 2];
    const int first = tile % 2 * kTokens;
    const int count = Min()(last_position + 1 - page.first_position, page.num_tokens) - first;
    if (count > 0) visit(page, first, Min()(count, kTokens));
  }
}

// One warp. A tile that is not full is moved back to end at its last token, because the memory
// after that may hold anything.
template <int kDim>
class Fetcher {
 public:
  __device__ explicit Fetcher(const HopperLaunch& p) : p_(p) {}

  __device__ void run(const Share& share) {
    for_each_tile(p_.attention, share, [&](const AttentionPage& page, int first, int count) {
      const int moved = first + count - kTokens;
      fill(static_cast<int>(page.offset / (kPageTokens * kDim)) + 2 * share.queries.kv_head,
           {moved, page.first_position + moved, kTokens - count, kTokens, page.evidence_index});
    });
    fill(-1, {});
  }

 private:
  __device__ void fill(int list, const Columns& columns) {
    auto& ring = shared_memory<Ring<kDim>>();
    ring.freed[at_.stage].wait(at_.lap - 1);
    if (lane_index() == 0) {
      SharedBarrier& filled = ring.filled[at_.stage];
      ring.columns[at_.stage] = columns;
      filled.arrive_expecting((int{list >= 0} + int{list_ >= 0}) * int{sizeof(ring.keys[0])});
      SFI_UNROLL
      for (int slab = 0; slab < Ring<kDim>::kSlabs; ++slab) {
        const int channel = slab * Slab<kTokens>::kChannels;
        if (list >= 0)
          p_.kv.start_copy(ring.keys[at_.stage][slab], list, columns.first_token, channel, filled);
        if (list_ >= 0)
          p_.kv.start_copy(ring.values[at_.stage][slab], list_ + 1, first_token_, channel, filled);
      }
    }
    __syncwarp();
    list_ = list;
    first_token_ = columns.first_token;
    at_.advance();
  }

  const HopperLaunch& p_;
  Cursor at_;
  int list_ = -1, first_token_ = 0;  // of the last tile's keys
};

// By one of the warps that have nothing else to do.
template <int kDim>
__device__ void write_norms(const SplitAttention& p, const Share& share) {
  if (!p.needs_norms(share.queries)) return;
  for_each_tile(p, share, [&](const AttentionPage& page, int first, int count) {
    for (int token = first + lane_index(); token < first + count; token += kWarpSize) {
      const auto* key =
          reinterpret_cast<const uint4*>(p.args.kv.address() + page.offset +
                                         (share.queries.kv_head * 2 * kPageTokens + token) * kDim);
      float squares = 0;
      SFI_UNROLL_4
      for (int chunk = 0; chunk < kDim / 8; ++chunk) squares += squares_of(key[chunk]);
      write_norm(p, share.queries, page.evidence_index, token, squares);
    }
  });
}

template <int kDim, bool kDecodes>
class Multiplier {
 public:
  __device__ explicit Multiplier(const SplitAttention& p) : p_(p) {}

  __device__ void run(const Share& share) {
    const int first = share.queries.first + warp_index() * kWarpQueries;
    WarpQueries<kDim> warp(p_, share.queries, first);
    wait_for_earlier_kernels();
    warp.load();
    if (await_stage()) add_tiles(warp);
    free_stage();
    write_row<0>(warp, share, warp.query_of(first, 0));
    write_row<1>(warp, share, warp.query_of(first, 1));
  }

 private:
  __device__ static Ring<kDim>& ring() { return shared_memory<Ring<kDim>>(); }

  // Returns whether it has keys.
  __device__ bool await_stage() const {
    ring().filled[at_.stage].wait(at_.lap);
    return ring().columns[at_.stage].end > 0;
  }

  // Every lane arrives, since each has read the stage's columns.
  __device__ void free_stage() {
    ring().freed[at_.stage].arrive();
    at_.advance();
  }

  __device__ void add_tiles(WarpQueries<kDim>& warp) {
    float logits[kTokens / 8][4];
    uint32_t weights[kTokens / 16][4];
    start_product<false>(logits, warp.queries, ring().keys[at_.stage]);
    finish_product<0>(logits);
    warp.weigh(logits, ring().columns[at_.stage]);
    free_stage();
    pack_weights(logits, weights);
    while (await_stage()) {
      start_product<false>(logits, warp.queries, ring().keys[at_.stage]);
      start_product<true>(warp.output, weights, ring().values[at_.stage]);
      finish_product<1>(logits);
      warp.weigh(logits, ring().columns[at_.stage]);
      finish_product<0>(warp.output);
      free_stage();
      warp.shrink_output();
      pack_weights(logits, weights);
    }
    start_product<true>(warp.output, weights, ring().values[at_.stage]);
    finish_product<0>(warp.output);
  }

  template <int kHalf>
  __device__ void write_row(const WarpQueries<kDim>& warp, const Share& share, int query) const {
    const QuerySlice& slice = share.queries;
    HeadPartial to;
    if (query < slice.end) {
      to = !kDecodes && p_.results == nullptr
               ? p_.partial(slice.group, slice.kv_head, query)
               : HeadPartial::packed(p_.result(slice.group, slice.kv_head, query, share.split),
                                     kDim);
    }
    warp.template write_row<kHalf>(to);
  }

  const SplitAttention& p_;
  Cursor at_;
};

// The grid is [KV heads][splits][slices of queries] for decoding, and [KV heads][slices * splits]
// [groups] for prefill. There the last slices come first, since they see the most.
template <bool kDecodes, typename Visit>
__device__ void for_own_shares(const SplitAttention& p, Visit visit) {
  const auto kv_head = static_cast<int>(blockIdx.x);
  const auto z = static_cast<int>(blockIdx.z);
  if constexpr (kDecodes) {
    p.for_each_share<kPrefillQueries>(kv_head, static_cast<int>(blockIdx.y), z, visit);
  } else {
    const Share share = p.prefill_share(kv_head, static_cast<int>(gridDim.y - 1 - blockIdx.y), z);
    if (share.queries.first < share.queries.end) visit(share);
  }
}

// No later kernel may start beside this one. A multiprocessor divides its cache only while it is
// idle, and the matrix products would be left with little.
template <int kDim, bool kDecodes>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_kernel(const __grid_constant__ HopperLaunch p) {
  if (auto& ring = shared_memory<Ring<kDim>>(); thread_index() == 0) {
    for (SharedBarrier& barrier : ring.filled) barrier.start(1);
    for (SharedBarrier& barrier : ring.freed) barrier.start(kQueryWarps * kWarpSize);
  }
  __syncthreads();  // the barriers are ready
  if (warp_index() >= kQueryWarps) {
    lower_registers<40>();
    wait_for_earlier_kernels();
    if (warp_index() == kQueryWarps) {
      Fetcher<kDim> fetcher(p);
      for_own_shares<kDecodes>(p.attention, [&](const Share& share) { fetcher.run(share); });
    } else if (warp_index() == kQueryWarps + 1) {
      for_own_shares<kDecodes>(p.attention,
                               [&](const Share& share) { write_norms<kDim>(p.attention, share); });
    }
  } else {
    raise_registers<232>();
    Multiplier<kDim, kDecodes> multiplier(p.attention);
    for_own_shares<kDecodes>(p.attention, [&](const Share& share) { multiplier.run(share); });
    wait_for_earlier_kernels();
  }
}

// Blocks run in waves, and splits can fill the last one. Costs are in a block's time for one tile.
int count_splits(int64_t num_blocks, int64_t num_tiles, int num_multiprocessors) {
  constexpr double kStartCost = 3, kCombineCost = 0.03;
  constexpr int64_t kMostWaves = 8;  // which bounds the memory for results
  const auto cost = [&](int64_t splits) {
    const int64_t waves = ceil_div(num_blocks * splits, num_multiprocessors);
    return static_cast<double>(waves) *
               (static_cast<double>(ceil_div(num_tiles, splits)) + kStartCost) +
           (splits > 1 ? kStartCost + kCombineCost * static_cast<double>(num_blocks * splits) : 0);
  };
  const int64_t most =
      std::max<int64_t>(std::min(kMostWaves * num_multiprocessors / num_blocks, num_tiles), 1);
  return static_cast<int>(std::ranges::min(std::views::iota(int64_t{1}, most + 1), {}, cost));
}

template <int kDim>
void attend_with(const Context& context, SplitAttention p) {
  const AttentionArgs& args = p.args;
  const int num_heads = args.heads.num_kv_heads;
  const int64_t num_slices = ceil_div(p.max_queries, kPrefillQueries);
  Grid grid{num_heads};
  if (p.decodes()) {
    p.num_splits =
        std::max(context.num_multiprocessors / static_cast<int>(num_heads * num_slices), 1);
    grid = {num_heads, p.num_splits, num_slices};
  } else {
    p.num_splits = count_splits(p.num_unsplit_blocks(), int64_t{args.bounds.group_pages} * 2,
                                context.num_multiprocessors);
    grid = {num_heads, num_slices * p.num_splits, args.groups.size()};
  }
  if (p.decodes() || p.num_splits > 1 || args.merge)
    p.results = context.scratch_for<float>(p.results_size());
  // A rank that has none of the pages still writes its empty results.
  const auto kv = args.bounds.group_pages == 0
                      ? SlabSource<kTokens>{}
                      : SlabSource<kTokens>::of(args.kv.address(),
                                                args.kv.size() / (int64_t{kPageTokens} * kDim),
                                                kPageTokens, kDim);
  launch_early(context, p.decodes() ? hopper_kernel<kDim, true> : hopper_kernel<kDim, false>, grid,
               kThreads, sizeof(Ring<kDim>), {kv, p});
  if (p.results != nullptr) combine_splits(context, p);
}

}  // namespace

void attend_on_hopper(const Context& context, const SplitAttention& attention) {
  (attention.args.heads.head_dim == 64 ? attend_with<64> : attend_with<128>)(context, attention);
}

}  // namespace sfi::cuda
