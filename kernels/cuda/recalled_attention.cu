// Attention to recalled tokens. The rows are few and lie far apart, so the time goes in waiting for
// them: many small blocks fetch all at once, and a second kernel merges their results.
#include "kernels/cuda/int8_rows.cuh"
#include "kernels/cuda/partials.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kPartTokens = kWarpSize;
constexpr int kWarpTokens = kPartTokens / kWarps;

struct RecalledLaunch {
  AttendRecalledArgs args;
  float* results;  // [rows][heads][parts], packed

  constexpr int num_parts() const { return args.layer.most_count / kPartTokens; }
  constexpr float* result(int64_t row, int head, int part) const {
    const HeadShape& heads = args.layer.heads;
    return results + ((row * heads.num_heads + head) * num_parts() + part) *
                         HeadPartial::packed_size(heads.head_dim);
  }
};

template <int kDim>
struct alignas(16) PartRoom {
  float keys[kPartTokens][kDim + 4];  // padded, since each lane reads a token of its own
  float values[kPartTokens][kDim];
  float queries[kWarps][kDim];
  float weights[kWarps][kPartTokens];
};

// A lane takes the channels whose codes share the bytes `lane`, `lane + 32` and so on.
template <int kDim>
__device__ void expand_row(const Bf16* sketch, int token, bool of_value,
                           float (&to)[kDim / kWarpSize]) {
  const SketchLayout layout{kDim};
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const float step = low_bf16(sketch[layout.step(token, of_value)].bits);
  SFI_UNROLL
  for (int j = 0; j < kDim / kWarpSize; ++j) {
    const int channel = channel_of(j);
    const int both = codes[channel % (kDim / 2)];
    to[j] = low_bf16(sketch[layout.means(token, of_value) + channel].bits) +
            low_bf16(sketch[layout.ranges(of_value) + channel].bits) * step *
                SketchLayout::steps_of(j < kDim / kWarpSize / 2 ? both & 15 : both >> 4);
  }
}

// Past the row's count, the last token is repeated.
template <int kDim>
__device__ void expand_rows(const AttendRecalledArgs& args, int64_t task, int first, int count) {
  const int own = warp_index() * kWarpTokens;
  float rows[kWarpTokens][2][kDim / kWarpSize];
  SFI_UNROLL
  for (int i = 0; i < kWarpTokens; ++i) {
    const int32_t position = args.position(task, first + Min()(own + i, count - 1));
    const Bf16* sketch = args.layer.sketch(task, position / kPageTokens);
    expand_row<kDim>(sketch, position % kPageTokens, false, rows[i][0]);
    expand_row<kDim>(sketch, position % kPageTokens, true, rows[i][1]);
  }
  auto& room = shared_memory<PartRoom<kDim>>();
  SFI_UNROLL
  for (int i = 0; i < kWarpTokens * kDim / kWarpSize; ++i) {
    const int token = i % kWarpTokens, j = i / kWarpTokens;
    room.keys[own + token][channel_of(j)] = rows[token][0][j];
    room.values[own + token][channel_of(j)] = rows[token][1][j];
  }
}

// A warp's lanes first take a token each, and then some channels.
template <int kDim>
__device__ void attend_head(const float* query, float scale, int count, const HeadPartial& to) {
  using Channels = typename Merged<kDim>::Channels;
  auto& room = shared_memory<PartRoom<kDim>>();
  float* own_query = room.queries[warp_index()];
  reinterpret_cast<Channels*>(own_query)[lane_index()] = Merged<kDim>::own_of(query);
  __syncwarp();
  float4 sums{};
  SFI_UNROLL_4
  for (int i = 0; i < kDim; i += 4) {
    const float4 q = *reinterpret_cast<const float4*>(own_query + i);
    const float4 k = *reinterpret_cast<const float4*>(room.keys[lane_index()] + i);
    sums = {sums.x + q.x * k.x, sums.y + q.y * k.y, sums.z + q.z * k.z, sums.w + q.w * k.w};
  }
  const float logit =
      lane_index() < count ? (sums.x + sums.y + sums.z + sums.w) * scale : kMinusInfinity;
  Merged<kDim> merged{warp_reduce(logit, Max())};
  const float weight = room.weights[warp_index()][lane_index()] = quick_exp(logit - merged.highest);
  merged.weight = warp_reduce(weight, Add());
  __syncwarp();
  SFI_UNROLL_4
  for (int token = 0; token < kPartTokens; ++token) {
    const Channels value = Merged<kDim>::own_of(room.values[token]);
    SFI_UNROLL
    for (int j = 0; j < Merged<kDim>::kCount; ++j)
      merged.sums.values[j] += room.weights[warp_index()][token] * value.values[j];
  }
  merged.write(to);
}

// The grid is [rows][KV heads][parts].
template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    recalled_kernel(const __grid_constant__ RecalledLaunch p) {
  let_next_kernel_start();
  const HeadShape& heads = p.args.layer.heads;
  const int64_t task = int64_t{blockIdx.x} * heads.num_kv_heads + blockIdx.y;
  const auto part = static_cast<int>(blockIdx.z);
  const int count = p.args.layer.row_of(task).count - part * kPartTokens;
  wait_for_earlier_kernels();
  if (count <= 0) return;
  expand_rows<kDim>(p.args, task, part * kPartTokens, count);
  __syncthreads();  // the rows are expanded
  for (int member = warp_index(); member < heads.group_size(); member += kWarps) {
    const int head = static_cast<int>(blockIdx.y) * heads.group_size() + member;
    attend_head<kDim>(p.args.queries.address() + blockIdx.x * heads.query_size() + head * kDim,
                      p.args.scale, count,
                      HeadPartial::packed(p.result(blockIdx.x, head, part), kDim));
  }
}

// The grid is [rows][heads], of one warp each.
template <int kDim>
__global__ void merge_recalled_kernel(const __grid_constant__ RecalledLaunch p) {
  let_next_kernel_start();
  const auto head = static_cast<int>(blockIdx.y);
  const int count = p.args.layer.rows.address()[blockIdx.x].count;
  wait_for_earlier_kernels();
  if (count == 0) return;
  const auto into =
      HeadPartial::of(p.args.layer.heads, p.args.partials.address(), blockIdx.x, head);
  Merged<kDim> merged;
  merged.add(into);
  merged.add_results(p.result(blockIdx.x, head, 0), (count + kPartTokens - 1) / kPartTokens);
  merged.write(into);
}

template <int kDim>
void attend_with(const Context& context, const AttendRecalledArgs& args) {
  const HeadShape& heads = args.layer.heads;
  const int64_t num_rows = args.layer.rows.size();
  RecalledLaunch p{args};
  p.results = context.scratch_for<float>(num_rows * heads.num_heads * p.num_parts() *
                                         HeadPartial::packed_size(kDim));
  launch_early(context, recalled_kernel<kDim>, {num_rows, heads.num_kv_heads, p.num_parts()},
               kWarps * kWarpSize, sizeof(PartRoom<kDim>), p);
  launch_early(context, merge_recalled_kernel<kDim>, {num_rows, heads.num_heads}, kWarpSize, 0, p);
}

}  // namespace

void attend_recalled(const Context& context, const AttendRecalledArgs& args) {
  with_head_size(args.layer.heads.head_dim,
                 [&](auto size) { attend_with<decltype(size)::value>(context, args); });
}

}  // namespace sfi::cuda
