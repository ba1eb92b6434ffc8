// Products of a few rows with weights that are read once, straight into the tensor cores' operands.
//
// A block takes 32 lines (rows of weights), and its warps take turns along them, 64 columns at a
// step. A sum does not depend on the order of its terms' columns, so each lane loads 16 bytes that
// lie together, and the inputs at the same columns. The first weights are on their way before the
// kernel waits for its input, which keeps memory busy between one product and the next.
#include "kernels/cuda/int8_rows.cuh"

namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLines = 32;
constexpr int kLaneLines = kLines / 8;
constexpr int kStepColumns = 64;
constexpr int kStride = kWarps * kStepColumns;
constexpr int kStages = 2;
constexpr int kPrefetchBytes = 2048;  // of each line, past those stages
constexpr int kTileRows = 8;
constexpr int kMostTiles = 4;
constexpr int kMostMatrices = 3;

struct Matrix {
  const void* data;
  Scales scales;
  Elements bias;
  int num_lines;
  int first_block, first_output;
};

struct FewRowsLaunch {
  Matrix matrices[kMostMatrices];
  int num_matrices;
  int size;  // of a line
  const uint16_t* input;
  ProductOutput output;
  bool gates, prefetches;
  int num_parts;  // of the rows. Blocks that follow each other share lines, through the L2 cache.
};

template <int kTiles>
struct Sums {
  float of_warps[kWarps][kTiles * kTileRows][kLines + 1];
};

// Four signed bytes as two pairs of bf16, exactly.
__device__ uint2 widen_bytes(uint32_t word) {
  return {widen_pair<0>(word, 1), widen_pair<2>(word, 1)};
}

// Four FP8 elements as two pairs of bf16.
__device__ uint2 scale_fp8(uint32_t word, float factor) {
  return {pack_bf16(small_fp8(word, 0) * factor, small_fp8(word, 1) * factor),
          pack_bf16(small_fp8(word, 2) * factor, small_fp8(word, 3) * factor)};
}

template <typename T, int kTiles>
class Product {
 public:
  __device__ explicit Product(const FewRowsLaunch& p)
      : p_(p),
        block_(static_cast<int>(blockIdx.x) / p.num_parts),
        first_row_(static_cast<int>(blockIdx.x) % p.num_parts * kTiles * kTileRows) {
    while (!p.gates && matrix_ + 1 < p.num_matrices &&
           block_ >= p.matrices[matrix_ + 1].first_block)
      ++matrix_;
    SFI_UNROLL
    for (int i = 0; i < kLaneLines; ++i) {
      const int line = i * 8 + lane_index() / 4;
      lines_[i] = line_start(line);
      if constexpr (kIsFp8) first_scales_[i] = held_index(line) * matrix_of(line).scales.per_row;
    }
  }

  __device__ void run() {
    const int first = warp_index() * kStepColumns;
    SFI_UNROLL
    for (int stage = 0; stage < kStages; ++stage) load_weights(stage, first + stage * kStride);
    if (p_.prefetches) prefetch();
    wait_for_earlier_kernels();
    SFI_UNROLL
    for (int stage = 0; stage < kStages; ++stage) load_inputs(stage, first + stage * kStride);
    for (int at = first; at < p_.size; at += kStages * kStride) {
      SFI_UNROLL
      for (int stage = 0; stage < kStages; ++stage) {
        multiply(stage);
        load_inputs(stage, at + (stage + kStages) * kStride);
        load_weights(stage, at + (stage + kStages) * kStride);
      }
    }
    share_sums();
    __syncthreads();  // every warp's sums are there
    write_outputs();
  }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<T, Int8>;
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;
  static constexpr int kLoads = sizeof(T);  // of a line, in a step

  // With a gate, the first half of the block's lines are the gate's, and the rest multiply them.
  __device__ int num_outputs() const { return p_.gates ? kLines / 2 : kLines; }
  __device__ const Matrix& matrix_of(int line) const {
    return p_.matrices[p_.gates ? line / (kLines / 2) : matrix_];
  }
  __device__ int index_of(int line) const {
    return (block_ - p_.matrices[matrix_].first_block) * num_outputs() +
           (line & (num_outputs() - 1));
  }
  // Past a matrix's end, a lane repeats the last line.
  __device__ int held_index(int line) const {
    return std::min(index_of(line), matrix_of(line).num_lines - 1);
  }
  __device__ const T* line_start(int line) const {
    return static_cast<const T*>(matrix_of(line).data) + int64_t{p_.size} * held_index(line);
  }
  // Of eight columns, of the 16 that a lane takes in a step.
  __device__ static int column(int half) {
    return kLoads == 1 ? lane_index() % 4 * 16 + half * 8 : lane_index() % 4 * 8 + half * 32;
  }

  __device__ void prefetch() const {
    const int rest = (p_.size - kStages * kStride) * static_cast<int>(sizeof(T));
    if (thread_index() < kLines && rest > 0)
      prefetch_to_l2(line_start(thread_index()) + kStages * kStride,
                     std::min(rest, int{kPrefetchBytes}));
  }

  __device__ void load_weights(int stage, int at) {
    SFI_UNROLL
    for (int i = 0; i < kLaneLines * kLoads; ++i) {
      const int own = at + column(i % kLoads);
      weights_[stage][i / kLoads][i % kLoads] = load_once(lines_[i / kLoads] + own, own < p_.size);
      if constexpr (kIsFp8) {
        const Scales& scales = matrix_of(i * 8).scales;
        scales_[stage][i] =
            own < p_.size ? scales.values[first_scales_[i] + (own >> scales.shift)] : 0;
      }
    }
  }

  __device__ void load_inputs(int stage, int at) {
    SFI_UNROLL
    for (int i = 0; i < kTiles * 2; ++i) {
      const int row = first_row_ + i / 2 * kTileRows + lane_index() / 4;
      const int own = at + column(i % 2);
      inputs_[stage][i / 2][i % 2] =
          row < p_.output.count && own < p_.size
              ? *reinterpret_cast<const uint4*>(p_.input + (row * p_.size + own))
              : uint4{};
    }
  }

  __device__ static uint2 half_of(const uint4& words, int half) {
    return half == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w};
  }

  // Four of a lane's 16 weights of one line, in the tensor cores' type.
  __device__ uint2 quarter_of(int stage, int line, int quarter) const {
    const uint4(&loads)[kLoads] = weights_[stage][line];
    if constexpr (kLoads == 1) {
      const uint2 words = half_of(loads[0], quarter / 2);
      const uint32_t word = quarter % 2 == 0 ? words.x : words.y;
      return kIsFp8 ? scale_fp8(word, scales_[stage][line] * kFp8InF32) : widen_bytes(word);
    } else {
      return half_of(loads[quarter / 2], quarter % 2);
    }
  }

  __device__ void multiply(int stage) {
    SFI_UNROLL
    for (int i = 0; i < 4 * kLaneLines / 2; ++i) {
      const int quarter = i / (kLaneLines / 2);
      const int pair = i % (kLaneLines / 2);
      const uint2 upper = quarter_of(stage, 2 * pair, quarter);
      const uint2 lower = quarter_of(stage, 2 * pair + 1, quarter);
      const uint32_t weights[4] = {upper.x, lower.x, upper.y, lower.y};
      SFI_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint2 inputs = half_of(inputs_[stage][tile][quarter / 2], quarter % 2);
        if constexpr (std::is_same_v<T, F16>) {
          mma_f16(sums_[pair][tile], weights, inputs.x, inputs.y);
        } else {
          mma(sums_[pair][tile], weights, inputs.x, inputs.y);
        }
      }
    }
  }

  __device__ void share_sums() const {
    auto& own = shared_memory<Sums<kTiles>>().of_warps[warp_index()];
    SFI_UNROLL
    for (int i = 0; i < kLaneLines / 2 * kTiles * 4; ++i) {
      const int pair = i / 4 / kTiles;
      const int tile = i / 4 % kTiles;
      own[tile * kTileRows + lane_index() % 4 * 2 + i % 2]
         [pair * 16 + i % 4 / 2 * 8 + lane_index() / 4] = sums_[pair][tile][i % 4];
    }
  }

  __device__ float result(int row, int line) const {
    float sum = 0;
    SFI_UNROLL
    for (const auto& of_warp : shared_memory<Sums<kTiles>>().of_warps) sum += of_warp[row][line];
    const Matrix& matrix = matrix_of(line);
    if constexpr (kIsInt8) sum *= matrix.scales.values[index_of(line)];
    if (matrix.bias.data != nullptr) sum += matrix.bias[index_of(line)];
    return sum * p_.output.scale;
  }

  __device__ void write_outputs() const {
    const ProductOutput& output = p_.output;
    const int line = lane_index();
    if (line >= num_outputs() || index_of(line) >= matrix_of(line).num_lines) return;
    for (int row = warp_index(); row < kTiles * kTileRows && first_row_ + row < output.count;
         row += kWarps) {
      float value = result(row, line);
      if (p_.gates) value = silu(value) * result(row, line + kLines / 2);
      const int64_t at =
          (first_row_ + row) * output.stride + matrix_of(line).first_output + index_of(line);
      if (output.type == DType::bf16) {
        static_cast<uint16_t*>(output.data)[at] = static_cast<uint16_t>(pack_bf16(value, 0));
      } else {
        float& target = static_cast<float*>(output.data)[at];
        target = output.adds ? target + value : value;
      }
    }
  }

  const FewRowsLaunch& p_;
  const int block_, first_row_;
  int matrix_ = 0;
  const T* lines_[kLaneLines] = {};
  int first_scales_[kLaneLines] = {};  // these two are only for FP8
  float scales_[kStages][kLaneLines] = {};
  uint4 weights_[kStages][kLaneLines][kLoads] = {};
  uint4 inputs_[kStages][kTiles][2] = {};
  float sums_[kLaneLines / 2][kTiles][4] = {};
};

template <typename T, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles == 1 ? 2 : 1)
    few_rows_kernel(const __grid_constant__ FewRowsLaunch p) {
  let_next_kernel_start();
  Product<T, kTiles>(p).run();
}

template <typename T, int kTiles>
void launch_tiles(const Context& context, FewRowsLaunch p, int64_t num_blocks) {
  p.num_parts = static_cast<int>(ceil_div(p.output.count, int64_t{kTiles} * kTileRows));
  launch_early(context, few_rows_kernel<T, kTiles>, {num_blocks * p.num_parts}, kThreads,
               sizeof(Sums<kTiles>), p);
}

template <typename T>
void launch_for(const Context& context, const FewRowsLaunch& p, int64_t num_blocks) {
  if (p.output.count <= kTileRows) {
    launch_tiles<T, 1>(context, p, num_blocks);
  } else if (p.output.count <= 2 * kTileRows) {
    launch_tiles<T, 2>(context, p, num_blocks);
  } else {
    launch_tiles<T, kMostTiles>(context, p, num_blocks);
  }
}

}  // namespace

// Each block reads all of the input, which for more rows costs more than the weights do. With int8
// or FP8 the limit is higher, since cuBLAS would need a widened copy.
bool suits_few_rows(std::span<const Projection> projections, int64_t num_rows) {
  const Weight& first = projections.front().matrix;
  const int64_t most_rows = has_scales(first.type) ? 64 : kMostTiles * kTileRows;
  return num_rows <= most_rows && first.type != DType::f32 && first.columns % 16 == 0 &&
         projections.size() <= kMostMatrices &&
         std::ranges::all_of(projections, [&](const Projection& projection) {
           return projection.matrix.type == first.type;
         });
}

void multiply_few_rows(const Context& context, std::span<const Projection> projections,
                       const FewRowsOptions& options, const void* input,
                       const ProductOutput& output) {
  const Weight& first = projections.front().matrix;
  FewRowsLaunch p{.size = static_cast<int>(first.columns),
                  .input = static_cast<const uint16_t*>(input),
                  .output = output,
                  .gates = options.gates,
                  .prefetches = !options.follows_attention};
  int num_blocks = 0;
  int num_outputs = 0;
  for (const auto& [matrix, bias] : projections) {
    const auto num_lines = static_cast<int>(matrix.rows);
    p.matrices[p.num_matrices++] = {matrix.data.get(), matrix.scales(), Elements(bias),
                                    num_lines,         num_blocks,      num_outputs};
    num_blocks += static_cast<int>(ceil_div(num_lines, kLines));
    num_outputs += num_lines;
  }
  if (p.gates) num_blocks = static_cast<int>(ceil_div(first.rows, kLines / 2));
  if (has_scales(first.type)) {
    (first.type == DType::fp8 ? launch_for<Fp8> : launch_for<Int8>)(context, p, num_blocks);
  } else {
    (first.type == DType::f16 ? launch_for<F16> : launch_for<Bf16>)(context, p, num_blocks);
  }
}

}  // namespace sfi::cuda
