// Gated DeltaNet, and the copies of states.
//
// A block takes one value head of one run, and keeps the head's matrix in registers, four lanes to
// a column. It convolves a tile of rows at once, and then takes them into the matrix one by one.
#include "kernels/cuda/block.cuh"

namespace sfi::cuda {
namespace {

constexpr int kDeltaRows = 16;
constexpr int kColumnLanes = 4;
constexpr int kMostValueDim = 128;

struct DeltaLaunch {
  DeltaShape shape;
  Elements taps, log_rates, decay_bias, norm;
  float epsilon;
  int32_t num_all_heads;
  Rows inputs, outputs;
  const DeltaRun* runs;
  StatePieces states;
};

template <int kKeyDim>
struct alignas(16) DeltaRoom {
  float mixed[kDeltaRows][2 * kKeyDim + kMostValueDim];  // the query, the key and the value
  float sums[kDeltaRows][kMostValueDim];
  float betas[kDeltaRows], kept[kDeltaRows];
  DeltaHead head;
};

template <int kKeyDim>
class DeltaBlock {
 public:
  __device__ DeltaBlock(const DeltaLaunch& p, const DeltaRun& run)
      : p_(p), run_(run), before_(p.states.piece(run.from, index())) {}

  __device__ void run() {
    SFI_UNROLL
    for (int i = 0; i < kHeld; ++i) matrix_[i] = before_[place_of(i)];
    if (thread_index() == 0) room().head = delta_head(p_.shape, p_.num_all_heads, index());
    __syncthreads();  // the head's places are there
    for (int first = 0; first < run_.num_rows; first += kDeltaRows) {
      const int count = Min()(int{kDeltaRows}, run_.num_rows - first);
      convolve(first, count);
      __syncthreads();  // the rows are convolved
      for (int i = warp_index(); i < 2 * count; i += num_warps()) set_length(i / 2, i % 2 == 0);
      __syncthreads();  // the queries and keys have their lengths
      SFI_NO_UNROLL
      for (int row = 0; row < count; ++row) take_row(row);
      __syncthreads();  // the sums are there, and the rows are free
      for (int row = warp_index(); row < count; row += num_warps()) finish(first, row);
    }
    if (run_.to >= 0) store(p_.states.piece(run_.to, index()));
  }

 private:
  static constexpr int kHeld = kKeyDim / kColumnLanes;

  __device__ static DeltaRoom<kKeyDim>& room() { return shared_memory<DeltaRoom<kKeyDim>>(); }
  __device__ static int index() { return static_cast<int>(blockIdx.y); }
  __device__ static int num_warps() { return block_size() / kWarpSize; }
  __device__ static int column() { return thread_index() / kColumnLanes; }
  // A column's lanes take four channels each in turn, so they read different banks.
  __device__ static int channel_of(int i) {
    return (i / 4 * kColumnLanes + thread_index() % kColumnLanes) * 4 + i % 4;
  }
  __device__ int place_of(int i) const { return channel_of(i) * p_.shape.value_dim + column(); }
  __device__ const float* inputs_of(int row) const {
    return row_of(p_.inputs, run_.first_row + row);
  }

  // Of the convolution. A negative row is one that the state remembers.
  __device__ int earlier_place(int row, int channel) const {
    return p_.shape.state_size() + row * p_.shape.num_channels() + channel;
  }
  __device__ float input(int row, int channel) const {
    return row < 0 ? before_[earlier_place(row, channel)]
                   : inputs_of(row)[head_.column_of(channel)];
  }

  __device__ void convolve(int first, int count) const {
    const int num_channels = p_.shape.num_channels(), num_taps = p_.shape.num_taps;
    for (int i = thread_index(); i < count * num_channels; i += block_size()) {
      const int row = i / num_channels, channel = i % num_channels;
      float sum = 0;
      for (int tap = 0; tap < num_taps; ++tap) {
        sum += p_.taps[head_.taps_of(channel) * num_taps + tap] *
               input(first + row + tap + 1 - num_taps, channel);
      }
      room().mixed[row][channel] = silu(sum);
    }
    if (thread_index() >= count) return;
    const float* inputs = inputs_of(first + thread_index());
    const float decay = inputs[head_.decay] + p_.decay_bias[head_.index];
    const float softplus = fmaxf(decay, 0) + log1pf(expf(-fabsf(decay)));
    room().kept[thread_index()] = expf(-expf(p_.log_rates[head_.index]) * softplus);
    room().betas[thread_index()] = sigmoid(inputs[head_.beta]);
  }

  __device__ static float squares_of(const float* values, int size) {
    float squares = 0;
    for (int i = lane_index(); i < size; i += kWarpSize) squares += values[i] * values[i];
    return warp_reduce(squares, Add());
  }

  __device__ static void set_length(int row, bool is_query) {
    float* values = room().mixed[row] + (is_query ? 0 : kKeyDim);
    const float squares = squares_of(values, kKeyDim) + kDeltaNormEpsilon;
    const float factor = 1 / sqrtf(is_query ? squares * kKeyDim : squares);
    for (int i = lane_index(); i < kKeyDim; i += kWarpSize) values[i] *= factor;
  }

  // The product of the lane's column with a query or a key.
  __device__ float times_matrix(const float* vector) const {
    float4 sums{};
    SFI_UNROLL
    for (int i = 0; i < kHeld; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(vector + channel_of(i));
      sums = {sums.x + matrix_[i] * four.x, sums.y + matrix_[i + 1] * four.y,
              sums.z + matrix_[i + 2] * four.z, sums.w + matrix_[i + 3] * four.w};
    }
    return warp_reduce<kColumnLanes>(sums.x + sums.y + sums.z + sums.w, Add());
  }

  __device__ void take_row(int row) {
    const float* query = room().mixed[row];
    const float* key = query + kKeyDim;
    const float kept = room().kept[row];
    const float update = room().betas[row] * (key[kKeyDim + column()] - kept * times_matrix(key));
    SFI_UNROLL
    for (int i = 0; i < kHeld; ++i) matrix_[i] = kept * matrix_[i] + update * key[channel_of(i)];
    const float sum = times_matrix(query);
    if (thread_index() % kColumnLanes == 0) room().sums[row][column()] = sum;
  }

  __device__ void finish(int first, int row) const {
    const int size = p_.shape.value_dim;
    const float* sums = room().sums[row];
    const float factor = 1 / sqrtf(squares_of(sums, size) / static_cast<float>(size) + p_.epsilon);
    const int num_copies = 1 + (first + row + 1 == run_.num_rows ? run_.num_repeats : 0);
    for (int i = lane_index(); i < size; i += kWarpSize) {
      const float output =
          sums[i] * factor * p_.norm[i] * silu(inputs_of(first + row)[head_.gate + i]);
      for (int copy = 0; copy < num_copies; ++copy)
        row_of(p_.outputs, run_.first_row + first + row + copy)[index() * size + i] = output;
    }
  }

  // A channel's inputs move from later places to earlier ones, so `after` may be the state before.
  __device__ void store(float* after) const {
    SFI_UNROLL
    for (int i = 0; i < kHeld; ++i) after[place_of(i)] = matrix_[i];
    for (int channel = thread_index(); channel < p_.shape.num_channels(); channel += block_size()) {
      for (int row = 1 - p_.shape.num_taps; row < 0; ++row)
        after[earlier_place(row, channel)] = input(run_.num_rows + row, channel);
    }
  }

  const DeltaLaunch& p_;
  const DeltaRun run_;
  const float* before_;
  const DeltaHead& head_ = room().head;
  float matrix_[kHeld] = {};
};

// The grid is [runs][value heads].
template <int kKeyDim>
__global__ void __launch_bounds__(kColumnLanes* kMostValueDim, 1)
    delta_kernel(const __grid_constant__ DeltaLaunch p) {
  take_turn();
  const DeltaRun run = p.runs[blockIdx.x];
  if (run.num_rows > 0) DeltaBlock<kKeyDim>(p, run).run();
}

constexpr int kCopyThreads = 256;

// The grid is [moves][parts].
__global__ void copy_blocks_kernel(CopyBlocksArgs args) {
  take_turn();
  const BlockMove move = args.moves.address()[blockIdx.x];
  const auto* from = reinterpret_cast<const uint32_t*>(args.from.address());
  auto* to = reinterpret_cast<uint32_t*>(args.to.address());
  const auto width = static_cast<uint32_t>(move.width);
  for (uint32_t i = blockIdx.y * kCopyThreads + threadIdx.x; i < width * move.num_rows;
       i += gridDim.y * kCopyThreads) {
    const int64_t row = i / width, column = i % width;
    to[move.to + row * move.to_stride + column] =
        move.from < 0 ? 0 : from[move.from + row * move.from_stride + column];
  }
}

}  // namespace

void run_delta(const Context& context, const DeltaArgs& args) {
  const auto& [taps, log_rates, decay_bias, norm] = args.weights;
  const DeltaShape& shape = args.shape;
  const bool is_wide = shape.key_dim == 128;
  expect((is_wide || shape.key_dim == 64) && shape.value_dim <= kMostValueDim &&
             shape.value_dim * kColumnLanes % kWarpSize == 0,
         "DeltaNet heads that have kernels");
  launch_early(context, is_wide ? delta_kernel<128> : delta_kernel<64>,
               {args.runs.size(), shape.num_value_heads()}, int64_t{kColumnLanes} * shape.value_dim,
               sizeof(DeltaRoom<128>),
               {shape, Elements(taps), Elements(log_rates), Elements(decay_bias),
                Elements(norm.scale), norm.epsilon, static_cast<int32_t>(log_rates.columns),
                args.inputs, args.outputs, args.runs.address(), args.states});
}

void copy_blocks(const Context& context, const CopyBlocksArgs& args) {
  expect(args.most_floats <= INT32_MAX, "a move that 32 bits can count");
  const int64_t num_parts =
      std::clamp<int64_t>(args.most_floats / (int64_t{8} * kCopyThreads), 1, 1024);
  launch_early(context, copy_blocks_kernel, {args.moves.size(), num_parts}, kCopyThreads, 0, args);
}

}  // namespace sfi::cuda
