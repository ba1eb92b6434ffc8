// Flash attention over pages, on tensor cores.
//
// A block streams tiles of 64 keys and values through swizzled shared memory, two stages deep, past
// queries that stay in registers, 16 to a warp. For prefill, a block has eight warps with queries
// of their own. For decoding and for checking drafts it has four, and where a group has too few
// queries for them, they divide the tokens instead. attention_splits.cuh says what each block
// takes.
//
// Fragments follow mma.m16n8k16. With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8,
// and in each 8 columns, columns 2t and 2t + 1.
#include "kernels/cuda/attention_tiles.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr float kLn2 = 0.69314718F;

template <KvType kType, int kHeadDim, int kBlockQueries>
struct Shape {
  static constexpr int kDim = kHeadDim;
  static constexpr int kQueries = kBlockQueries;
  static constexpr int kWarps = kQueries <= kMaxDecodeQueries ? 4 : 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTokenParts = kWarps * kWarpQueries / kQueries;
  static constexpr int kWarpTokens = kTileTokens / kTokenParts;
  // Tokens whose logits are in registers at once; with a head of 128, a whole tile's would spill.
  static constexpr int kPassTokens =
      kTokenParts == 1 && kDim == 128 ? kWarpTokens / 2 : kWarpTokens;
  using KvStages = Stages<kType, kDim, kThreads>;
};

template <typename S>
union Shared {
  typename S::KvStages stages;
  // At the end, the results of warps that divided the tokens.
  float parts[S::kTokenParts][S::kTokenParts == 1 ? 1 : S::kQueries][S::kDim + 1];
};

struct TileInfo {
  const Bf16* keys;
  int first_position;
  int num_tokens;  // that some query of the block sees
};

// What a lane knows of one of its two rows.
struct RowState {
  int position = -1;  // sees nothing: a row past the group's end
  float highest = kLowest;
  float sum = 0;            // this lane's part
  float* logits = nullptr;  // its line of evidence in the first page
  int num_lines = 0;
};

template <typename S>
class Block {
 public:
  __device__ Block(const SplitAttention& p, const AttentionGroup& group, int first_query)
      : p_(p),
        group_(group),
        num_queries_(p.num_queries(group)),
        first_query_(first_query),
        shared_(shared_memory<Shared<S>>()) {
    const int end = Min()(num_queries_, first_query_ + S::kQueries);
    int needs_norms = 0;
    for (int query = first_query_ + lane_index(); query < end; query += kWarpSize) {
      const AttentionRow& row = p.row(group, query);
      last_position_ = Max()(last_position_, row.position);
      needs_norms |= int{row.evidence.offset >= 0 && row.evidence.needs_norms};
    }
    last_position_ = warp_reduce(last_position_, Max());
    writes_norms_ = warp_reduce(needs_norms, Max()) != 0 && warp_index() < S::kTokenParts;
  }

  // Attends over the group's tiles [first, end), for its result number `split`.
  __device__ void run(int first, int end, int split) {
    wait_for_earlier_kernels();
    if (first < end) start_copy(first);
    load_query<0>();
    load_query<1>();
    for (int tile = first; tile < end; ++tile) {
      wait_for_copies<0>();
      __syncthreads();  // everyone's copies have landed, and everyone has left the other stage
      if (tile + 1 < end) start_copy(tile + 1);
      add_tile(tile);
    }
    write_results(split);
  }

 private:
  static constexpr int kSteps = S::kDim / 16;  // of the sum over a head

  __device__ static int kv_head() { return static_cast<int>(blockIdx.y); }
  __device__ static int column() { return lane_index() % 4 * 2; }
  __device__ static int first_token() { return warp_index() % S::kTokenParts * S::kWarpTokens; }
  __device__ static int local_query(int half) {
    return warp_index() / S::kTokenParts * kWarpQueries + half * 8 + lane_index() / 4;
  }

  // A row's evidence for this KV head in the first page.
  __device__ static float* evidence_line(const AttentionArgs& args, const EvidencePlace& place,
                                         int line) {
    return args.evidence.address() + place.offset +
           (int64_t{kv_head()} * place.num_lines + line) * kPageTokens;
  }

  __device__ const AttentionPage& page_of(int tile) const {
    return p_.args.pages.address()[group_.first_page + tile / kTilesPerPage];
  }

  // From there to a tile's own place.
  __device__ int64_t evidence_offset(int tile, int num_lines) const {
    const int64_t page = page_of(tile).evidence_index;
    return page * p_.args.heads.num_kv_heads * num_lines * kPageTokens +
           tile % kTilesPerPage * kTileTokens;
  }

  template <int kHalf>
  __device__ void load_query() {
    const int query = first_query_ + local_query(kHalf);
    if (query >= num_queries_) return;
    const AttentionRow& row = p_.row(group_, query);
    rows_[kHalf].position = row.position;
    if (row.evidence.offset >= 0) {
      rows_[kHalf].num_lines = row.evidence.num_lines;
      rows_[kHalf].logits = evidence_line(
          p_.args, row.evidence, row.evidence.first_line + query % p_.args.heads.group_size());
    }
    const float* values = p_.args.queries.address() + row.query_offset +
                          p_.head(kv_head(), query) * S::kDim + column();
    SFI_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const float2 low = *reinterpret_cast<const float2*>(values + step * 16);
      const float2 high = *reinterpret_cast<const float2*>(values + step * 16 + 8);
      queries_[step][kHalf] = pack_bf16(low.x, low.y);
      queries_[step][2 + kHalf] = pack_bf16(high.x, high.y);
    }
  }

  __device__ TileInfo tile_info(int tile) const {
    const AttentionPage& page = page_of(tile);
    const int first = tile % kTilesPerPage * kTileTokens;
    const int seen = last_position_ + 1 - page.first_position;
    const int count = (seen < page.num_tokens ? seen : page.num_tokens) - first;
    return {p_.args.kv.address() + page.offset +
                (kv_head() * 2 * kPageTokens + first) * S::KvStages::kRowSize,
            page.first_position + first, count < kTileTokens ? count : kTileTokens};
  }

  __device__ void start_copy(int tile) {
    const TileInfo info = tile_info(tile);
    if (info.num_tokens <= 0) return;
    shared_.stages.start_copy(tile, info.keys, info.num_tokens);
    commit_copies();
  }

  __device__ void add_tile(int tile) {
    const TileInfo info = tile_info(tile);
    if (info.num_tokens > 0) shared_.stages.widen(tile);
    if (info.num_tokens <= first_token()) return;
    write_norms(tile);
    SFI_NO_UNROLL
    for (int pass = 0; pass < S::kWarpTokens / S::kPassTokens; ++pass) {
      add_tokens(tile, info, first_token() + pass * S::kPassTokens);
    }
  }

  __device__ void add_tokens(int tile, const TileInfo& info, int first) {
    TilePair<S::kDim>& stage = shared_.stages.tiles(tile);
    const int lane = lane_index();

    float logits[S::kPassTokens / 8][4] = {};
    SFI_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      SFI_UNROLL
      for (int n = 0; n < S::kPassTokens / 16; ++n) {
        uint32_t keys[4];
        load_matrices<false>(keys, stage.keys.at(first + n * 16 + lane / 16 * 8 + lane % 8,
                                                 2 * step + lane / 8 % 2));
        mma(logits[2 * n], queries_[step], keys[0], keys[1]);
        mma(logits[2 * n + 1], queries_[step], keys[2], keys[3]);
      }
    }

    softmax<0>(logits, info, tile, first);
    softmax<1>(logits, info, tile, first);

    SFI_UNROLL
    for (int n = 0; n < S::kPassTokens / 16; ++n) {
      const uint32_t weights[4] = {pack_bf16(logits[2 * n][0], logits[2 * n][1]),
                                   pack_bf16(logits[2 * n][2], logits[2 * n][3]),
                                   pack_bf16(logits[2 * n + 1][0], logits[2 * n + 1][1]),
                                   pack_bf16(logits[2 * n + 1][2], logits[2 * n + 1][3])};
      SFI_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        uint32_t values[4];
        load_matrices<true>(values,
                            stage.values.at(first + n * 16 + lane % 16, 2 * step + lane / 16));
        mma(output_[2 * step], weights, values[0], values[1]);
        mma(output_[2 * step + 1], weights, values[2], values[3]);
      }
    }
  }

  // For each sequence whose first query is in this block, by the warps that hold the block's first.
  __device__ void write_norms(int tile) {
    if (!writes_norms_) return;
    const int group_size = p_.args.heads.group_size();
    for (int token = first_token() + lane_index(); token < first_token() + S::kWarpTokens;
         token += kWarpSize) {
      const float squares = shared_.stages.squared_norm(tile, token);
      for (int query = (first_query_ + group_size - 1) / group_size * group_size;
           query < first_query_ + S::kQueries && query < num_queries_; query += group_size) {
        const EvidencePlace& place = p_.row(group_, query).evidence;
        if (place.offset < 0 || place.first_line != 0) continue;
        evidence_line(p_.args, place,
                      place.num_lines - 1)[evidence_offset(tile, place.num_lines) + token] =
            squares;
      }
    }
  }

  // Keeps one row's logits for the Selector, masks them, and turns them into weights, in base 2.
  template <int kHalf>
  __device__ void softmax(float (&logits)[S::kPassTokens / 8][4], const TileInfo& info, int tile,
                          int first) {
    const float scale = p_.args.scale;
    RowState& row = rows_[kHalf];
    const int seen = row.position + 1 - info.first_position;
    const int num_visible = seen < info.num_tokens ? seen : info.num_tokens;
    float highest = row.highest;
    SFI_UNROLL
    for (int n = 0; n < S::kPassTokens / 8; ++n) {
      const int token = first + n * 8 + column();
      float& a = logits[n][2 * kHalf];
      float& b = logits[n][2 * kHalf + 1];
      if (row.logits != nullptr) {
        *reinterpret_cast<float2*>(row.logits + evidence_offset(tile, row.num_lines) + token) = {
            a * scale, b * scale};
      }
      a = token < num_visible ? a * (scale * kLog2E) : kMinusInfinity;
      b = token + 1 < num_visible ? b * (scale * kLog2E) : kMinusInfinity;
      highest = fmaxf(highest, fmaxf(a, b));
    }
    highest = warp_reduce<4>(highest, Max());
    const float shrink = fast_exp2(row.highest - highest);
    row.highest = highest;
    row.sum *= shrink;
    SFI_UNROLL
    for (int i = 0; i < S::kPassTokens / 4; ++i) {
      float& value = logits[i / 2][2 * kHalf + i % 2];
      value = fast_exp2(value - highest);
      row.sum += value;
    }
    SFI_UNROLL
    for (int i = 0; i < S::kDim / 4; ++i) output_[i / 2][2 * kHalf + i % 2] *= shrink;
  }

  // Writes one row as its output and log-sum-exp, if `to` is not null.
  template <int kHalf>
  __device__ void write_row(float* to) {
    const float sum = warp_reduce<4>(rows_[kHalf].sum, Add());
    if (to == nullptr) return;
    const float factor = sum == 0 ? 0 : 1 / sum;
    SFI_UNROLL
    for (int i = 0; i < S::kDim / 4; ++i) {
      to[i / 2 * 8 + column() + i % 2] = output_[i / 2][2 * kHalf + i % 2] * factor;
    }
    if (column() == 0) to[S::kDim] = rows_[kHalf].highest * kLn2 + logf(sum);
  }

  __device__ float* result_of(int local, int split) const {
    const int query = first_query_ + local;
    return query < num_queries_ ? p_.result(group_, kv_head(), query, split) : nullptr;
  }

  __device__ void write_results(int split) {
    if constexpr (S::kTokenParts == 1) {
      write_row<0>(result_of(local_query(0), split));
      write_row<1>(result_of(local_query(1), split));
    } else {
      __syncthreads();  // the tiles' memory is free
      write_row<0>(shared_.parts[warp_index() % S::kTokenParts][local_query(0)]);
      write_row<1>(shared_.parts[warp_index() % S::kTokenParts][local_query(1)]);
      __syncthreads();
      for (int local = warp_index(); local < S::kQueries; local += S::kWarps) {
        if (float* to = result_of(local, split)) merge_parts(local, to);
      }
    }
  }

  __device__ void merge_parts(int local, float* to) const {
    float lse = kMinusInfinity;
    for (const auto& part : shared_.parts) lse = log_add(lse, part[local][S::kDim]);
    for (int i = lane_index(); i < S::kDim; i += kWarpSize) {
      float value = 0;
      for (const auto& part : shared_.parts)
        value += expf(part[local][S::kDim] - fmaxf(lse, kLowest)) * part[local][i];
      to[i] = value;
    }
    if (lane_index() == 0) to[S::kDim] = lse;
  }

  const SplitAttention& p_;
  const AttentionGroup group_;
  const int num_queries_;
  const int first_query_;
  Shared<S>& shared_;
  int last_position_ = -1;
  bool writes_norms_ = false;
  RowState rows_[2];
  uint32_t queries_[kSteps][4] = {};
  float output_[S::kDim / 8][4] = {};
};

// The grid is [tiles of queries * splits][KV heads][groups].
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    prefill_attention_kernel(const __grid_constant__ SplitAttention p) {
  const AttentionGroup group = p.args.groups.address()[blockIdx.z];
  const int first_query = static_cast<int>(blockIdx.x) / p.num_splits * S::kQueries;
  if (first_query >= p.num_queries(group)) return;
  const int run = p.library.run_of(static_cast<int>(blockIdx.z), group, first_query);
  const int first = run < 0 ? 0 : p.library.runs[run].num_pages * kTilesPerPage;
  const int64_t count = group.num_pages * kTilesPerPage - first;
  const int split = static_cast<int>(blockIdx.x) % p.num_splits;
  Block<S>(p, group, first_query)
      .run(first + static_cast<int>(count * split / p.num_splits),
           first + static_cast<int>(count * (split + 1) / p.num_splits), split);
}

// How many groups end at or before `tile`, when all groups' tiles lie end to end.
__device__ int count_groups_before(const SplitAttention& p, int tile, int first_query) {
  int count = 0;
  for (int first = 0, passed = 0; first < p.args.groups.size() && passed <= tile;
       first += kWarpSize) {
    const int own = p.num_tiles(first + lane_index(), first_query);
    const Scanned<int> tiles = warp_scan(own, 0, Add());
    count += __popc(__ballot_sync(kWholeWarp, passed + tiles.before + own <= tile));
    passed += tiles.total;
  }
  return count;
}

// The grid is [splits][KV heads][slices of queries].
template <typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    decode_attention_kernel(const __grid_constant__ SplitAttention p) {
  let_next_kernel_start();
  const auto block = static_cast<int>(blockIdx.x);
  const int first_query =
      S::kQueries == kPrefillQueries ? static_cast<int>(blockIdx.z) * S::kQueries : 0;
  int left = p.tiles_per_block(first_query);
  int index = count_groups_before(p, block * left, first_query);
  int first = block * left - p.tiles_before(index, first_query);
  for (; left > 0 && index < p.args.groups.size(); ++index, first = 0) {
    const int count = Min()(p.num_tiles(index, first_query) - first, left);
    if (count == 0) continue;
    Block<S>(p, p.args.groups.address()[index], first_query)
        .run(first, first + count, block + index);
    left -= count;
    __syncthreads();  // the next group may use the shared memory
  }
  wait_for_earlier_kernels();
}

template <typename S>
void prefill(const Context& context, const AttentionArgs& args, LibraryAttention* library) {
  SplitAttention p{args, GroupKind::prefill, args.bounds.group_rows * args.heads.group_size()};
  if (library != nullptr) p.library = library->start(context, args);
  const int64_t unsplit =
      ceil_div(args.rows.size() * args.heads.group_size(), S::kQueries) * args.heads.num_kv_heads;
  p.num_splits = static_cast<int>(
      std::clamp<int64_t>(int64_t{2} * context.num_multiprocessors / unsplit, 1,
                          std::max<int64_t>(int64_t{args.bounds.group_pages} * kTilesPerPage, 1)));
  p.results = context.scratch_for<float>(p.results_size());
  launch(context, prefill_attention_kernel<S>,
         {ceil_div(p.max_queries, S::kQueries) * p.num_splits, args.heads.num_kv_heads,
          args.groups.size()},
         S::kThreads, sizeof(Shared<S>), p);
  combine_splits(context, p);
}

template <typename S>
void decode(const Context& context, const AttentionArgs& args, int max_queries) {
  constexpr bool kIsLong = S::kQueries == kPrefillQueries;
  constexpr int kBlocksPerMultiprocessor = kIsLong ? 1 : 2;
  SplitAttention p{
      args, kIsLong ? GroupKind::long_tail : GroupKind::few_queries, max_queries,
      std::max(kBlocksPerMultiprocessor * context.num_multiprocessors / args.heads.num_kv_heads,
               1)};
  p.results = context.scratch_for<float>(p.results_size());
  launch_early(context, decode_attention_kernel<S>,
               {p.num_splits, args.heads.num_kv_heads, ceil_div(max_queries, S::kQueries)},
               S::kThreads, sizeof(Shared<S>), p);
  combine_splits(context, p);
}

template <KvType kType, int kDim>
void attend_with(const Context& context, const AttentionArgs& args, LibraryAttention* library) {
  const int most = args.bounds.group_rows * args.heads.group_size();
  const int longest_tail =
      std::min(args.bounds.group_rows, AttentionGroup::kMaxTailRows) * args.heads.group_size();
  const bool is_alone = args.groups.size() == 1;
  if (args.bounds.group_rows > AttentionGroup::kMaxTailRows) {
    prefill<Shape<kType, kDim, kPrefillQueries>>(context, args, library);
    if (is_alone) return;
  }
  if (longest_tail > kMaxDecodeQueries) {
    decode<Shape<kType, kDim, kPrefillQueries>>(context, args, longest_tail);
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

template <KvType kType>
void attend_to(const Context& context, const AttentionArgs& args, LibraryAttention* library) {
  (args.heads.head_dim == 64 ? attend_with<kType, 64> : attend_with<kType, 128>)(context, args,
                                                                                 library);
}

}  // namespace

void attend(const Context& context, const AttentionArgs& args) {
  LibraryAttention* library =
      context.library != nullptr && context.library->is_for(args.heads) ? context.library : nullptr;
  expect(args.heads.head_dim == 64 || args.heads.head_dim == 128, "a head size that has kernels");
  if (args.groups.empty()) return;
  (args.heads.kv_type == KvType::int8 ? attend_to<KvType::int8>
                                      : attend_to<KvType::bf16>)(context, args, library);
}

}  // namespace sfi::cuda
