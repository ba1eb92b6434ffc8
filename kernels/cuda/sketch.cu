// Making sketches.
#include "kernels/cuda/int8_rows.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;  // at least a head's channels

__device__ Bf16 rounded(float value) { return {static_cast<uint16_t>(pack_bf16(value, 0))}; }
__device__ float widened(Bf16 value) { return low_bf16(value.bits); }

// A block takes the keys or the values of one sketch into shared memory. Then a thread takes each
// channel, and then a warp each token.
template <KvType kType, int kDim>
class SketchMaker {
 public:
  static constexpr int kRowWords = (kType == KvType::int8 ? int8_row_bytes(kDim) : 2 * kDim) / 4;

  struct Room {
    uint32_t rows[kPageTokens][kRowWords];
    float means[kBlocksPerPage][kDim], ranges[kDim];
    uint8_t signs[kDim / 8][kPageTokens];
  };

  __device__ explicit SketchMaker(const SketchArgs& args)
      : args_(args),
        of_value_(blockIdx.y == 1),
        rows_(args.from.data.address() + args.moves.address()[blockIdx.x].from +
              (of_value_ ? args.from.value_offset : 0)),
        sketch_(args.to.address() + args.moves.address()[blockIdx.x].to) {}

  __device__ void run() const {
    load_rows();
    __syncthreads();  // the rows are there
    if (thread_index() < kDim) write_channel(thread_index());
    __syncthreads();  // the means and ranges are there
    for (int token = warp_index(); token < kPageTokens; token += kThreads / kWarpSize)
      write_row(token);
    __syncthreads();  // the signs are there
    for (int i = thread_index(); !of_value_ && i < kDim * kPageTokens / 32; i += kThreads)
      reinterpret_cast<uint32_t*>(sketch_)[i] = reinterpret_cast<const uint32_t*>(room().signs)[i];
  }

 private:
  static constexpr int kCount = kDim / kWarpSize;

  __device__ static SketchLayout layout() { return {kDim}; }
  __device__ static Room& room() { return shared_memory<Room>(); }

  // Rows of int8 are aligned to only four bytes.
  __device__ void load_rows() const {
    using Chunk = std::conditional_t<kType == KvType::int8, uint32_t, uint4>;
    constexpr int kRowChunks = kRowWords * 4 / sizeof(Chunk);
    for_each_item(
        kPageTokens * kRowChunks,
        [&](int i) {
          return reinterpret_cast<const Chunk*>(rows_ + i / kRowChunks *
                                                            args_.token_stride)[i % kRowChunks];
        },
        [&](int i, const Chunk& chunk) { reinterpret_cast<Chunk*>(room().rows)[i] = chunk; });
  }

  __device__ static float element(int token, int channel) {
    return stored_element<kType, kDim>(reinterpret_cast<const Bf16*>(room().rows[token]), channel);
  }

  __device__ void write_channel(int channel) const {
    const int block = of_value_ ? kPageTokens : kBlockTokens;
    float distances = 0;
    float farthest = SketchLayout::kLeastScale;
    for (int first = 0; first < kPageTokens; first += block) {
      float sum = 0;
      SFI_UNROLL_4
      for (int token = first; token < first + block; ++token) sum += element(token, channel);
      const Bf16 mean = rounded(sum / static_cast<float>(block));
      sketch_[layout().means(first, of_value_) + channel] = mean;
      room().means[first / block][channel] = widened(mean);
      SFI_UNROLL_4
      for (int token = first; token < first + block; ++token) {
        const float distance = fabsf(element(token, channel) - widened(mean));
        distances += distance;
        farthest = fmaxf(farthest, distance);
      }
    }
    if (!of_value_) sketch_[layout().key_spreads() + channel] = rounded(distances / kPageTokens);
    sketch_[layout().ranges(of_value_) + channel] = rounded(farthest);
    room().ranges[channel] = widened(rounded(farthest));
  }

  __device__ void write_row(int token) const {
    WarpRow<kCount> x;
    float farthest = SketchLayout::kLeastScale;
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int channel = channel_of(j);
      const int block = of_value_ ? 0 : token / kBlockTokens;
      x[j] = (element(token, channel) - room().means[block][channel]) / room().ranges[channel];
      const unsigned signs = __ballot_sync(kWholeWarp, x[j] > 0);
      if (lane_index() % 8 == 0)
        room().signs[channel / 8][token] = static_cast<uint8_t>(signs >> lane_index());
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
template <KvType kType, int kDim>
__global__ void sketch_kernel(const __grid_constant__ SketchArgs args) {
  SketchMaker<kType, kDim>(args).run();
}

template <KvType kType, int kDim>
void sketch_with(const Context& context, const SketchArgs& args) {
  launch(context, sketch_kernel<kType, kDim>, {args.moves.size(), 2}, kThreads,
         sizeof(typename SketchMaker<kType, kDim>::Room), args);
}

}  // namespace

void sketch(const Context& context, const SketchArgs& args) {
  with_head_size(args.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    (args.heads.kv_type == KvType::int8 ? sketch_with<KvType::int8, kDim>
                                        : sketch_with<KvType::bf16, kDim>)(context, args);
  });
}

}  // namespace sfi::cuda
