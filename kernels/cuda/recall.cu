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

// Each row's pages are cut into parts. The rows' parts lie in order, with at most one unused
// between.
struct ChooseLaunch {
  ChooseRecalledArgs args;
  int part_pages;
  float* guesses;             // [KV heads][parts][part_pages][kPageTokens]
  RankedCandidate* of_parts;  // [KV heads][parts][most_count]

  constexpr int64_t num_parts() const {
    return args.layer.total_pages / part_pages + args.layer.rows.size();
  }
  __device__ int first_part(int64_t row) const {
    return args.layer.rows.address()[row].pages_before / part_pages + static_cast<int>(row);
  }
  __device__ int row_of(int part) const {
    int low = 0;
    for (auto high = static_cast<int>(args.layer.rows.size()) - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_part(middle) <= part) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// One part of the KV head that `blockIdx.y` names.
struct Part {
  int64_t task;
  int first_page, num_pages;  // there are none if its row recalls nothing
  float* guesses;
  RankedCandidate* best;

  __device__ Part(const ChooseLaunch& p, int index) {
    const RecallLayer& layer = p.args.layer;
    const int row = p.row_of(index);
    task = int64_t{row} * layer.heads.num_kv_heads + blockIdx.y;
    first_page = (index - p.first_part(row)) * p.part_pages;
    const RecallRow& own = layer.rows.address()[row];
    num_pages = own.count > 0 ? Min()(own.num_pages - first_page, p.part_pages) : 0;
    const int64_t place = blockIdx.y * p.num_parts() + index;
    guesses = p.guesses + place * p.part_pages * kPageTokens;
    best = p.of_parts + place * layer.most_count;
  }
};

struct SignTables {
  uint32_t of_warps[kScanWarps][kWarpSize][17];  // padded, so that lanes write to different banks
};

// A lane makes the table of four channels, and then adds up the entries of eight tokens.
template <int kDim>
class PageScan {
 public:
  __device__ PageScan(const ChooseRecalledArgs& args, int64_t task, int page)
      : args_(args),
        queries_(args.queries_of(task)),
        lse_(args.lse_of(task)),
        sketch_(args.layer.sketch(task, page)),
        spreads_(args.spreads_of(task, page)) {}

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
      const auto* query = reinterpret_cast<const float4*>(queries_ + head * kDim);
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
          offsets_[byte] = args_.scale * sum - lse_[head];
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
  const float* queries_;
  const float* lse_;
  const Bf16* sketch_;
  const Bf16* spreads_;
  float factors_[kWordHeads] = {}, offsets_[kWordHeads] = {};
  float best_[kLaneTokens] = {};
};

// The grid is [parts][KV heads][part_pages / kScanWarps].
template <int kDim>
__global__ void scan_kernel(const __grid_constant__ ChooseLaunch p) {
  const Part part(p, static_cast<int>(blockIdx.x));
  take_turn();
  const int page = static_cast<int>(blockIdx.z) * kScanWarps + warp_index();
  if (page < part.num_pages)
    PageScan<kDim>(p.args, part.task, part.first_page + page)
        .run(part.guesses + page * kPageTokens);
}

// The grid is [parts][KV heads].
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    best_guesses_kernel(const __grid_constant__ ChooseLaunch p) {
  const Part part(p, static_cast<int>(blockIdx.x));
  take_turn();
  if (part.num_pages <= 0) return;
  const RecallRow& row = p.args.layer.row_of(part.task);
  const int first = part.first_page * kPageTokens;
  const int size = part.num_pages * kPageTokens;
  const int32_t* support = p.args.layer.support(part.task);
  for_each_item(
      row.num_support, [&](int slot) { return support[slot] - first; },
      [&](int /*slot*/, int at) {
        if (at >= 0 && at < size) part.guesses[at] = kMinusInfinity;
      });
  __syncthreads();  // the support is ruled out
  const int count = keep_best(
      size, [&](int at) { return rank_candidate(part.guesses[at], first + at); }, row.count,
      part.best, shared_memory<KeepRoom>());
  for (int i = count + thread_index(); i < p.args.layer.most_count; i += block_size())
    part.best[i] = 0;
}

// The grid is [rows][KV heads].
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    choose_kernel(const __grid_constant__ ChooseLaunch p) {
  const Part first(p, p.first_part(blockIdx.x));
  take_turn();
  const RecallLayer& layer = p.args.layer;
  const RecallRow& row = layer.row_of(first.task);
  if (row.count == 0) return;
  keep_best((row.num_pages + p.part_pages - 1) / p.part_pages * layer.most_count,
            [&](int i) { return first.best[i]; }, row.count, layer.chosen_of(first.task),
            shared_memory<KeepRoom>());
}

}  // namespace

// The parts are as long as makes the two rounds of choosing about equal for a row of mean length.
void choose_recalled(const Context& context, const ChooseRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  const int64_t num_heads = layer.heads.num_kv_heads;
  const auto balanced = static_cast<int>(
      std::sqrt(layer.total_pages / layer.rows.size() * (layer.most_count / kPageTokens)));
  ChooseLaunch p{args, std::max(balanced, kLeastPartPages)};
  const int64_t part_tokens = int64_t{p.part_pages} * kPageTokens;
  const int64_t num_kept = num_heads * p.num_parts() * layer.most_count;
  p.of_parts =
      context.scratch_for<RankedCandidate>(num_kept + num_heads * p.num_parts() * part_tokens / 2);
  p.guesses = reinterpret_cast<float*>(p.of_parts + num_kept);
  launch_early(context, layer.heads.head_dim == 64 ? scan_kernel<64> : scan_kernel<128>,
               {p.num_parts(), num_heads, ceil_div(p.part_pages, kScanWarps)},
               kScanWarps * kWarpSize, sizeof(SignTables), p);
  launch_early(context, best_guesses_kernel, {p.num_parts(), num_heads},
               threads_to_keep(part_tokens), sizeof(KeepRoom), p);
  launch_early(context, choose_kernel, {layer.rows.size(), num_heads},
               threads_to_keep(p.num_parts() * layer.most_count), sizeof(KeepRoom), p);
}

}  // namespace sfi::cuda
