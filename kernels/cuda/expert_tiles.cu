// The experts' products for many rows: choices are grouped by expert, and each group is multiplied
// in tiles on the tensor cores.
#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/experts.cuh"

namespace sfi::cuda {
namespace {

constexpr int kGroupThreads = 512;
constexpr int kProductThreads = 4 * kWarpSize;
constexpr int kSide = kTileTokens;  // a tile's rows, and its depth
constexpr int kMmaSide = 16;
constexpr int kFragments = kSide / kMmaSide;
// Blocks that share one group's tiles, in case most rows choose the same expert.
constexpr int64_t kMaxGroupSplits = 8;

using SquareTile = Tile<kSide>;
constexpr int kRowsPerCopy = kProductThreads / SquareTile::kRowChunks;
constexpr int kCopies = kSide / kRowsPerCopy;  // by a thread, for a tile

struct GroupLaunch {
  const int32_t* experts;
  int num_choices;
  ExpertGroups groups;
};

// A block for each expert. No row chooses an expert twice, so its members fit.
__global__ void group_kernel(GroupLaunch p) {
  const int expert = static_cast<int>(blockIdx.x);
  int32_t* members = p.groups.members + int64_t{expert} * p.groups.num_rows;
  int count = 0;
  for (int first = 0; first < p.num_choices; first += kGroupThreads) {
    const int choice = first + thread_index();
    const bool is_member = choice < p.num_choices && p.experts[choice] == expert;
    const int place = take_places(int{is_member}, count, shared_memory<ReduceRoom>());
    if (is_member) members[place] = choice;
  }
  if (thread_index() == 0) p.groups.counts[expert] = count;
}

struct ProductStage {
  SquareTile inputs;
  SquareTile weights[2];  // the gate's and the up's rows, or else twice as many of one matrix
};

struct ProductShared {
  ProductStage stages[kStages];
};

constexpr int outputs_per_block(bool is_gated) { return is_gated ? kSide : 2 * kSide; }

// Up to kSide members of a group against a block's rows of weights. A warp takes all the members,
// and kMmaSide rows of each tile of weights.
template <typename T, bool kGated>
class TileProduct {
 public:
  __device__ TileProduct(const ExpertProduct& product, const int32_t* members, int num_members)
      : p_(product), members_(members), num_members_(num_members) {
    SFI_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      input_rows_[i] =
          copied_row(i) < num_members ? members[copied_row(i)] / p_.choices_per_input : 0;
    }
  }

  __device__ void run() {
    const int num_steps = (p_.size + kSide - 1) / kSide;
    start_copies(0);
    for (int step = 0; step < num_steps; ++step) {
      wait_for_copies<0>();
      __syncthreads();  // this step's tiles are there, and the last step's are free
      if (step + 1 < num_steps) start_copies(step + 1);
      multiply(stage(step));
    }
    __syncthreads();  // the next product may overwrite the tiles
    SFI_UNROLL
    for (int m = 0; m < kFragments; ++m) {
      store<0>(m);
      store<1>(m);
    }
  }

 private:
  __device__ static ProductStage& stage(int step) {
    return shared_memory<ProductShared>().stages[step % kStages];
  }
  __device__ static int copied_row(int i) {
    return i * kRowsPerCopy + thread_index() / SquareTile::kRowChunks;
  }
  __device__ static int first_output(int tile) {
    return static_cast<int>(blockIdx.x) * outputs_per_block(kGated) + (kGated ? 0 : tile * kSide);
  }

  // Types with scales pass through registers, where they are scaled.
  __device__ void copy_weights(uint4* to, bool of_ups, int output, int column) const {
    const bool is_there = output < p_.num_outputs && column < p_.size;
    const T* from = p_.row<T>(of_ups, blockIdx.z, is_there ? output : 0) +
                    stored_count<T>(is_there ? column : 0);
    if constexpr (sizeof(T) == 1) {
      *to = is_there ? load_scaled(from, p_.scales<T>(of_ups, blockIdx.z).at(output, column))
                     : uint4{};
    } else {
      copy_async(to, from, is_there);
    }
  }

  // What lies outside the matrices becomes zeros.
  __device__ void start_copies(int step) const {
    const int chunk = thread_index() % SquareTile::kRowChunks;
    const int column = step * kSide + chunk * kChunk;
    SFI_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const bool has_input = copied_row(i) < num_members_ && column < p_.size;
      copy_async(stage(step).inputs.at(copied_row(i), chunk),
                 static_cast<const Bf16*>(p_.inputs) +
                     (has_input ? int64_t{input_rows_[i]} * p_.size + column : 0),
                 has_input);
      SFI_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        copy_weights(stage(step).weights[tile].at(copied_row(i), chunk), kGated && tile == 1,
                     first_output(tile) + copied_row(i), column);
      }
    }
    commit_copies();
  }

  __device__ void multiply(ProductStage& tiles) {
    const int lane = lane_index();
    SFI_UNROLL
    for (int k = 0; k < kFragments; ++k) {
      uint32_t weights[2][4];
      SFI_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        load_matrices<false>(weights[tile], tiles.weights[tile].at(
                                                warp_index() * kMmaSide + lane / 16 * 8 + lane % 8,
                                                2 * k + lane / 8 % 2));
      }
      SFI_UNROLL
      for (int m = 0; m < kFragments; ++m) {
        if (m * kMmaSide >= num_members_) continue;
        uint32_t inputs[4];
        load_matrices<false>(inputs, tiles.inputs.at(m * kMmaSide + lane % 16, 2 * k + lane / 16));
        SFI_UNROLL
        for (int n = 0; n < 4; ++n) {
          const uint32_t* pair = &weights[n / 2][n % 2 * 2];
          if constexpr (std::is_same_v<T, F16>) {
            mma_f16(sums_[m][n], inputs, pair[0], pair[1]);
          } else {
            mma(sums_[m][n], inputs, pair[0], pair[1]);
          }
        }
      }
    }
  }

  // A lane holds two neighbouring outputs, for one member in each half of a fragment.
  template <int kHalf>
  __device__ void store(int m) const {
    const int member = m * kMmaSide + kHalf * 8 + lane_index() / 4;
    if (member >= num_members_) return;
    const int64_t row = int64_t{members_[member]} * p_.num_outputs;
    SFI_UNROLL
    for (int n = 0; n < (kGated ? 2 : 4); ++n) {
      const int output =
          first_output(n / 2) + warp_index() * kMmaSide + n % 2 * 8 + lane_index() % 4 * 2;
      if (output >= p_.num_outputs) continue;
      const float* own = &sums_[m][n][2 * kHalf];
      const int64_t expert = blockIdx.z;
      if constexpr (kGated) {
        const float* ups = &sums_[m][2 + n][2 * kHalf];
        static_cast<uint32_t*>(p_.outputs)[(row + output) / 2] =
            pack(p_.finish(expert, output, own[0], ups[0]),
                 p_.finish(expert, output + 1, own[1], ups[1]));
      } else {
        static_cast<float2*>(p_.outputs)[(row + output) / 2] = {
            p_.finish(expert, output, own[0]), p_.finish(expert, output + 1, own[1])};
      }
    }
  }

  __device__ static uint32_t pack(float low, float high) {
    return std::is_same_v<T, F16> ? float_to_f16(low) | (uint32_t{float_to_f16(high)} << 16)
                                  : pack_bf16(low, high);
  }

  const ExpertProduct& p_;
  const int32_t* members_;
  int num_members_;
  int input_rows_[kCopies];
  float sums_[kFragments][4][4] = {};  // [members][two runs of 8 outputs in each tile of weights]
};

struct ProductLaunch {
  ExpertProduct product;
  ExpertGroups groups;
};

// The grid is [outputs][splits][experts]. An expert that no row chose is not read.
template <typename T, bool kGated>
__global__ void __launch_bounds__(kProductThreads) expert_tile_kernel(ProductLaunch p) {
  const int count = p.groups.counts[blockIdx.z];
  const int32_t* members = p.groups.members + int64_t{blockIdx.z} * p.groups.num_rows;
  const int stride = static_cast<int>(gridDim.y) * kSide;
  for (int first = static_cast<int>(blockIdx.y) * kSide; first < count; first += stride) {
    TileProduct<T, kGated>(p.product, members + first, std::min(count - first, int{kSide})).run();
  }
}

template <typename T>
auto tile_kernel_for(bool is_gated) {
  return is_gated ? expert_tile_kernel<T, true> : expert_tile_kernel<T, false>;
}

}  // namespace

void group_choices(const Context& context, const int32_t* experts, int num_choices,
                   const ExpertGroups& groups) {
  launch(context, group_kernel, {groups.num_experts}, kGroupThreads, sizeof(ReduceRoom),
         {experts, num_choices, groups});
}

void multiply_groups(const Context& context, const ExpertProduct& product,
                     const ExpertGroups& groups) {
  const bool is_gated = product.ups.data != nullptr;
  const Grid grid{ceil_div(product.num_outputs, outputs_per_block(is_gated)),
                  std::min(ceil_div(groups.num_rows, kSide), kMaxGroupSplits), groups.num_experts};
  auto kernel = tile_kernel_for<Bf16>(is_gated);
  if (product.matrices.type == DType::f16) kernel = tile_kernel_for<F16>(is_gated);
  if (product.matrices.type == DType::int8) kernel = tile_kernel_for<Int8>(is_gated);
  if (product.matrices.type == DType::fp8) kernel = tile_kernel_for<Fp8>(is_gated);
  if (product.matrices.type == DType::mxfp4) kernel = tile_kernel_for<Fp4Pair>(is_gated);
  launch(context, kernel, grid, kProductThreads, sizeof(ProductShared), {product, groups});
}

}  // namespace sfi::cuda
