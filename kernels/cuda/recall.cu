// Choosing the tokens that a fast step recalls.
//
// A warp scans a page by tables in shared memory. Four sign bits choose one of 16 words, which has
// a byte for each of four query heads: the sum of the sizes of those of the four weights whose sign
// the key shares. That is at most 60, so that four words add up with no carry.
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

constexpr int kScanWarps = 4;
constexpr int kLaneTokens = kPageTokens / kWarpSize;
constexpr int kWordHeads = 4;
constexpr int kLeastPartPages = 16;

struct ChooseLaunch {
  ChooseRecalledArgs args;
  int part_pages, num_parts;
  float* guesses;             // [tasks][most_pages][kPageTokens]
  RankedCandidate* of_parts;  // [tasks][parts][most_count]

  __device__ float* guesses_of(int page) const {
    return guesses + (int64_t{blockIdx.x} * args.layer.most_pages + page) * kPageTokens;
  }
  __device__ RankedCandidate* best_of(int part) const {
    return of_parts + (int64_t{blockIdx.x} * num_parts + part) * args.layer.most_count;
  }
};

struct SignTables {
  uint32_t of_warps[kScanWarps][kWarpSize][17];  // padded, so that lanes write to different banks
};

// A lane makes the table of four channels, and then adds up the entries of eight tokens.
template <int kDim>
class PageScan {
 public:
  __device__ PageScan(const ChooseRecalledArgs& args, int page)
      : args_(args),
        sketch_(args.layer.sketch(blockIdx.x, page)),
        spreads_(args.spreads_of(blockIdx.x, page)) {}

  __device__ void run(float* guesses) {
    SFI_UNROLL
    for (float& best : best_) best = kMinusInfinity;
    for (int first = 0; first < args_.layer.heads.group_size(); first += kWordHeads) {
      make_tables(first);
      __syncwarp();
      add_entries();
      __syncwarp();
    }
    auto* own = reinterpret_cast<float4*>(guesses + lane_index() * kLaneTokens);
    own[0] = {best_[0], best_[1], best_[2], best_[3]};
    own[1] = {best_[4], best_[5], best_[6], best_[7]};
  }

 private:
  __device__ static bool has_channels() { return lane_index() < kDim / 4; }
  __device__ static auto& tables() { return shared_memory<SignTables>().of_warps[warp_index()]; }

  __device__ static float4 own_of(const Bf16* line) {
    if (!has_channels()) return {};
    const uint2 pairs = *reinterpret_cast<const uint2*>(line + 4 * lane_index());
    return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
  }

  // Heads past the group's end repeat its last.
  __device__ void make_tables(int first_head) {
    const SketchLayout layout{kDim};
    const float4 spreads = own_of(spreads_);
    uint32_t above[4] = {}, below[4] = {};
    SFI_UNROLL
    for (int byte = 0; byte < kWordHeads; ++byte) {
      const int head = Min()(first_head + byte, args_.layer.heads.group_size() - 1);
      const auto* query =
          reinterpret_cast<const float4*>(args_.queries_of(blockIdx.x) + head * kDim);
      const float4 q = has_channels() ? query[lane_index()] : float4{};
      const float weights[] = {q.x * spreads.x, q.y * spreads.y, q.z * spreads.z, q.w * spreads.w};
      float largest = SketchLayout::kLeastScale;
      SFI_UNROLL
      for (const float weight : weights) largest = fmaxf(largest, fabsf(weight));
      largest = warp_reduce(largest, Max());
      const float unit = largest / ChooseRecalledArgs::kMostWeight;
      float sizes = 0;
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float whole = rintf(weights[i] * (ChooseRecalledArgs::kMostWeight / largest));
        above[i] |= static_cast<uint32_t>(fmaxf(whole, 0)) << 8 * byte;
        below[i] |= static_cast<uint32_t>(fmaxf(-whole, 0)) << 8 * byte;
        sizes += fabsf(whole);
      }
      factors_[byte] = 2 * unit * args_.scale;
      SFI_UNROLL
      for (int block = 0; block < SketchLayout::kBlocks; ++block) {
        const float4 m = own_of(sketch_ + layout.key_means() + block * kDim);
        const float sum =
            warp_reduce(q.x * m.x + q.y * m.y + q.z * m.z + q.w * m.w - sizes * unit, Add());
        if (block == lane_index() * kLaneTokens / SketchLayout::kBlockTokens)
          offsets_[byte] = args_.scale * sum - args_.lse_of(blockIdx.x)[head];
      }
    }
    SFI_UNROLL
    for (int entry = 0; entry < 16; ++entry) {
      uint32_t word = 0;
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) word += (entry >> i & 1) != 0 ? above[i] : below[i];
      tables()[lane_index()][entry] = word;
    }
  }

  __device__ void add_entries() {
    constexpr uint32_t kEvenBytes = 0x00FF00FFU;
    uint32_t even[kLaneTokens] = {}, odd[kLaneTokens] = {};  // heads, in 16 bits each
    const uint2* signs = reinterpret_cast<const uint2*>(sketch_) + lane_index();
    SFI_UNROLL_4
    for (int group = 0; group < kDim / 4; group += 4) {
      const uint2 lines[] = {signs[group / 2 * kWarpSize], signs[(group / 2 + 1) * kWarpSize]};
      SFI_UNROLL
      for (int token = 0; token < kLaneTokens; ++token) {
        uint32_t word = 0;
        SFI_UNROLL
        for (int j = 0; j < 4; ++j) {
          const uint32_t bytes = token < 4 ? lines[j / 2].x : lines[j / 2].y;
          word += tables()[group + j][bytes >> (token % 4 * 8 + j % 2 * 4) & 15];
        }
        even[token] += word & kEvenBytes;
        odd[token] += word >> 8 & kEvenBytes;
      }
    }
    SFI_UNROLL
    for (int token = 0; token < kLaneTokens; ++token) {
      SFI_UNROLL
      for (int byte = 0; byte < kWordHeads; ++byte) {
        const uint32_t sum =
            (byte % 2 == 0 ? even[token] : odd[token]) >> (byte / 2 * 16) & 0xFFFFU;
        best_[token] =
            fmaxf(best_[token], static_cast<float>(sum) * factors_[byte] + offsets_[byte]);
      }
    }
  }

  const ChooseRecalledArgs& args_;
  const Bf16* sketch_;
  const Bf16* spreads_;
  float factors_[kWordHeads] = {}, offsets_[kWordHeads] = {};
  float best_[kLaneTokens] = {};
};

// The grid is [tasks][pages / kScanWarps].
template <int kDim>
__global__ void scan_kernel(const __grid_constant__ ChooseLaunch p) {
  take_turn();
  const RecallRow& row = p.args.layer.row_of(blockIdx.x);
  const int page = static_cast<int>(blockIdx.y) * kScanWarps + warp_index();
  if (row.count > 0 && page < row.num_pages) PageScan<kDim>(p.args, page).run(p.guesses_of(page));
}

// The grid is [tasks][parts].
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    best_guesses_kernel(const __grid_constant__ ChooseLaunch p) {
  take_turn();
  const RecallRow& row = p.args.layer.row_of(blockIdx.x);
  const int first_page = static_cast<int>(blockIdx.y) * p.part_pages;
  if (row.count == 0 || first_page >= row.num_pages) return;
  const int first = first_page * kPageTokens;
  const int size = Min()(row.num_pages - first_page, p.part_pages) * kPageTokens;
  float* guesses = p.guesses_of(first_page);
  const int32_t* support = p.args.layer.support(blockIdx.x);
  for_each_item(
      row.num_support, [&](int slot) { return support[slot] - first; },
      [&](int /*slot*/, int at) {
        if (at >= 0 && at < size) guesses[at] = kMinusInfinity;
      });
  __syncthreads();  // the support is ruled out
  RankedCandidate* best = p.best_of(static_cast<int>(blockIdx.y));
  const int count = keep_best(
      size, [&](int at) { return rank_candidate(guesses[at], first + at); }, row.count, best,
      shared_memory<KeepRoom>());
  for (int i = count + thread_index(); i < p.args.layer.most_count; i += block_size()) best[i] = 0;
}

__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    choose_kernel(const __grid_constant__ ChooseLaunch p) {
  take_turn();
  const RecallLayer& layer = p.args.layer;
  const RecallRow& row = layer.row_of(blockIdx.x);
  if (row.count == 0) return;
  const RankedCandidate* all = p.best_of(0);
  keep_best((row.num_pages + p.part_pages - 1) / p.part_pages * layer.most_count,
            [&](int i) { return all[i]; }, row.count, layer.chosen_of(blockIdx.x),
            shared_memory<KeepRoom>());
}

}  // namespace

// The parts are as long as makes the two rounds of choosing about equal.
void choose_recalled(const Context& context, const ChooseRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  const int64_t count_pages = layer.most_count / kPageTokens;
  const auto part_pages =
      std::max(static_cast<int>(std::sqrt(layer.most_pages * count_pages)), kLeastPartPages);
  const int64_t num_parts = ceil_div(layer.most_pages, part_pages);
  const int64_t num_kept = layer.num_tasks() * num_parts * layer.most_count;
  auto* kept = context.scratch_for<RankedCandidate>(
      num_kept + layer.num_tasks() * layer.most_pages * kPageTokens / 2);
  const ChooseLaunch p{args, part_pages, static_cast<int>(num_parts),
                       reinterpret_cast<float*>(kept + num_kept), kept};
  launch_early(context, layer.heads.head_dim == 64 ? scan_kernel<64> : scan_kernel<128>,
               {layer.num_tasks(), ceil_div(layer.most_pages, kScanWarps)}, kScanWarps * kWarpSize,
               sizeof(SignTables), p);
  launch_early(context, best_guesses_kernel, {layer.num_tasks(), num_parts},
               threads_to_keep(int64_t{std::min(part_pages, layer.most_pages)} * kPageTokens),
               sizeof(KeepRoom), p);
  launch_early(context, choose_kernel, {layer.num_tasks()},
               threads_to_keep(num_parts * layer.most_count), sizeof(KeepRoom), p);
}

}  // namespace sfi::cuda
