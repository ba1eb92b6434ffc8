// Making sketches, and expanding their rows again.
#include "kernels/cuda/int8_rows.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 128;  // at least a head's channels

__device__ Bf16 rounded(float value) { return {static_cast<uint16_t>(pack_bf16(value, 0))}; }
__device__ float widened(Bf16 value) { return low_bf16(value.bits); }

// A block takes the keys or the values of one sketch: first a thread for each channel, and then a
// warp for each token.
template <int kDim>
class SketchMaker {
 public:
  __device__ explicit SketchMaker(const SketchArgs& args)
      : args_(args),
        of_value_(blockIdx.y == 1),
        rows_(args.from.data.address() + args.moves.address()[blockIdx.x].from +
              (of_value_ ? args.from.value_offset : 0)),
        sketch_(args.to.address() + args.moves.address()[blockIdx.x].to) {}

  __device__ void run() const {
    if (thread_index() < kDim) write_channel(thread_index());
    __syncthreads();  // the means and ranges are written
    for (int token = warp_index(); token < kPageTokens; token += kThreads / kWarpSize)
      write_row(token);
  }

 private:
  static constexpr int kCount = kDim / kWarpSize;

  __device__ static SketchLayout layout() { return {kDim}; }

  __device__ float element(int token, int channel) const {
    const Bf16* row = rows_ + token * args_.token_stride;
    if (args_.heads.kv_type == KvType::bf16) return widened(row[channel]);
    return static_cast<float>(reinterpret_cast<const int8_t*>(row)[channel]) *
           widened(reinterpret_cast<const Int8Tail*>(row + kDim / 2)->scale);
  }

  __device__ void write_channel(int channel) const {
    const int block = of_value_ ? kPageTokens : SketchLayout::kBlockTokens;
    float distances = 0;
    float farthest = SketchLayout::kLeastScale;
    for (int first = 0; first < kPageTokens; first += block) {
      float sum = 0;
      for (int token = first; token < first + block; ++token) sum += element(token, channel);
      const Bf16 mean = rounded(sum / static_cast<float>(block));
      sketch_[layout().means(first, of_value_) + channel] = mean;
      for (int token = first; token < first + block; ++token) {
        const float distance = fabsf(element(token, channel) - widened(mean));
        distances += distance;
        farthest = fmaxf(farthest, distance);
      }
    }
    if (!of_value_) sketch_[layout().key_spreads() + channel] = rounded(distances / kPageTokens);
    sketch_[layout().ranges(of_value_) + channel] = rounded(farthest);
  }

  __device__ void write_row(int token) const {
    WarpRow<kCount> x;
    float farthest = SketchLayout::kLeastScale;
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int channel = channel_of(j);
      x[j] = element(token, channel) - widened(sketch_[layout().means(token, of_value_) + channel]);
      x[j] /= widened(sketch_[layout().ranges(of_value_) + channel]);
      const unsigned signs = __ballot_sync(kWholeWarp, x[j] > 0);
      if (!of_value_ && lane_index() % 8 == 0) {
        reinterpret_cast<uint8_t*>(sketch_)[channel / 8 * kPageTokens + token] =
            static_cast<uint8_t>(signs >> lane_index());
      }
      farthest = fmaxf(farthest, fabsf(x[j]));
    }
    const Bf16 step = rounded(warp_reduce(farthest, Max()) / SketchLayout::kMostSteps);
    if (lane_index() == 0) sketch_[layout().step(token, of_value_)] = step;
    auto* codes = reinterpret_cast<uint8_t*>(sketch_ + layout().codes(token, of_value_));
    SFI_UNROLL
    for (int j = 0; j < kCount / 2; ++j) {
      codes[channel_of(j)] =
          static_cast<uint8_t>(SketchLayout::code_of(x[j] / widened(step)) |
                               SketchLayout::code_of(x[kCount / 2 + j] / widened(step)) << 4);
    }
  }

  const SketchArgs& args_;
  const bool of_value_;
  const Bf16* rows_;
  Bf16* sketch_;
};

// The grid is [sketches][keys, values].
template <int kDim>
__global__ void sketch_kernel(const __grid_constant__ SketchArgs args) {
  SketchMaker<kDim>(args).run();
}

// The grid is [tasks][recalled keys and values / warps], with a warp for each.
__global__ void expand_kernel(const __grid_constant__ ExpandRecalledArgs args) {
  take_turn();
  const SketchLayout& layout = args.layer.places.layout;
  const int item = static_cast<int>(blockIdx.y) * (kThreads / kWarpSize) + warp_index();
  const int index = item / 2;
  const bool of_value = item % 2 == 1;
  if (index >= args.layer.row_of(blockIdx.x).count) return;
  const int32_t position = args.position(blockIdx.x, index);
  const int token = position % kPageTokens;
  const Bf16* sketch = args.layer.sketch(blockIdx.x, position / kPageTokens);
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const float step = widened(sketch[layout.step(token, of_value)]);
  const int half = layout.head_dim / 2;
  for (int i = lane_index(); i < layout.head_dim; i += kWarpSize) {
    const float steps = SketchLayout::steps_of(i < half ? codes[i] & 15 : codes[i - half] >> 4);
    args.target(blockIdx.x, index, of_value)[i] =
        rounded(widened(sketch[layout.means(token, of_value) + i]) +
                widened(sketch[layout.ranges(of_value) + i]) * step * steps);
  }
}

}  // namespace

void sketch(const Context& context, const SketchArgs& args) {
  launch(context, args.heads.head_dim == 64 ? sketch_kernel<64> : sketch_kernel<128>,
         {args.moves.size(), 2}, kThreads, 0, args);
}

void expand_recalled(const Context& context, const ExpandRecalledArgs& args) {
  launch_early(context, expand_kernel,
               {args.layer.num_tasks(), 2 * args.layer.most_count / (kThreads / kWarpSize)},
               kThreads, 0, args);
}

}  // namespace sfi::cuda
