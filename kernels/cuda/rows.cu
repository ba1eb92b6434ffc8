// The kernels that treat each row alone.
#include "kernels/cuda/int8_rows.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRowThreads = 512;

struct NormView {
  Elements scale;  // no data if there is no norm
  float epsilon = 0;

  explicit NormView(const Norm* norm) {
    if (norm == nullptr) return;
    scale = Elements(norm->scale);
    epsilon = norm->epsilon;
  }

  __device__ bool applies() const { return scale.data != nullptr; }
  __device__ float factor(float squares, int64_t size) const {
    return 1 / sqrtf(squares / static_cast<float>(size) + epsilon);
  }
};

// A grid with a thread for each element of `rows` rows of `size`.
Grid element_grid(int64_t rows, int64_t size) { return {rows, ceil_div(size, kThreads)}; }
__device__ int64_t own_column() { return int64_t{blockIdx.y} * kThreads + threadIdx.x; }

struct EmbedLaunch {
  Elements table;
  Scales scales;
  int64_t size;
  const Token* tokens;
  Rows output;
  float scale;
};

__global__ void embed_kernel(EmbedLaunch p) {
  const int64_t column = own_column();
  if (column >= p.size) return;
  const Token token = p.tokens[blockIdx.x];
  float& value = row_of(p.output, blockIdx.x)[column];
  if (token < 0) {
    value = 0;
    return;
  }
  value = p.table[token * p.size + column] * p.scales.at(token, column) * p.scale;
}

struct ConvertLaunch {
  Rows input;
  int64_t size;
  NormView norm;
  DType type;
  void* output;
};

template <int kWidth>
struct alignas(kWidth * sizeof(float)) Floats {
  float values[kWidth];
};

template <int kWidth>
struct alignas(kWidth * sizeof(uint16_t)) Halves {
  uint16_t values[kWidth];
};

template <int kWidth>
__device__ Floats<kWidth> norm_scales(const ConvertLaunch& p, int64_t piece) {
  Floats<kWidth> scales;
  SFI_UNROLL
  for (int i = 0; i < kWidth; ++i)
    scales.values[i] =
        p.norm.applies() && piece * kWidth < p.size ? p.norm.scale[piece * kWidth + i] : 1;
  return scales;
}

template <int kWidth>
__device__ void store_converted(const ConvertLaunch& p, int64_t piece,
                                const Floats<kWidth>& values) {
  const int64_t at = blockIdx.x * (p.size / kWidth) + piece;
  if (p.type == DType::f32) {
    static_cast<Floats<kWidth>*>(p.output)[at] = values;
    return;
  }
  Halves<kWidth> halves;
  SFI_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    const float value = values.values[i];
    halves.values[i] =
        p.type == DType::f16 ? float_to_f16(value) : static_cast<uint16_t>(pack_bf16(value, 0));
  }
  static_cast<Halves<kWidth>*>(p.output)[at] = halves;
}

// A block for each row, whose threads take pieces of `kWidth` elements.
template <int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads) convert_kernel(ConvertLaunch p) {
  let_next_kernel_start();
  Floats<kWidth> scales = norm_scales<kWidth>(p, thread_index());
  wait_for_earlier_kernels();
  const auto* row = reinterpret_cast<const Floats<kWidth>*>(row_of(p.input, blockIdx.x));
  const int64_t num_pieces = p.size / kWidth;
  float factor = 1;
  if (p.norm.applies()) {
    float squares = 0;
    for (int64_t piece = thread_index(); piece < num_pieces; piece += block_size()) {
      const Floats<kWidth> values = row[piece];
      SFI_UNROLL
      for (const float value : values.values) squares += value * value;
    }
    factor = p.norm.factor(block_reduce(squares, Add(), shared_memory<ReduceRoom>()), p.size);
  }
  for (int64_t piece = thread_index(); piece < num_pieces; piece += block_size()) {
    Floats<kWidth> values = row[piece];
    SFI_UNROLL
    for (int i = 0; i < kWidth; ++i)
      values.values[i] = values.values[i] * factor * scales.values[i];
    store_converted(p, piece, values);
    scales = norm_scales<kWidth>(p, piece + block_size());
  }
}

struct BiasLaunch {
  Elements bias;
  float scale;
  int64_t size;
  Rows output;
};

__global__ void bias_kernel(BiasLaunch p) {
  const int64_t column = own_column();
  if (column < p.size) row_of(p.output, blockIdx.x)[column] += p.bias[column] * p.scale;
}

struct GateLaunch {
  Rows ups;
  int64_t size;
  Rows output;
};

__global__ void gate_kernel(GateLaunch p) {
  const int64_t column = own_column();
  if (column >= p.size) return;
  float& value = row_of(p.output, blockIdx.x)[column];
  value = silu(value) * row_of(p.ups, blockIdx.x)[column];
}

struct ApplyGatesLaunch {
  Rows values, gates;
  Activation activation;
  GateRuns runs;
  Elements thresholds;  // may have no data
};

__global__ void apply_gates_kernel(ApplyGatesLaunch p) {
  take_turn();
  const int64_t column = own_column();
  if (column >= p.runs.num_values()) return;
  float x = row_of(p.gates, blockIdx.x)[p.runs.gate_of(column)];
  if (p.thresholds.data != nullptr) x -= p.thresholds[column / p.runs.size];
  row_of(p.values, blockIdx.x)[column] *= p.activation == Activation::sigmoid
                                              ? sigmoid(x)
                                              : x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}

struct AddNormedLaunch {
  Rows branch, rows;
  int64_t size;
  NormView norm;
};

// A block for each row.
__global__ void __launch_bounds__(kMaxRowThreads) add_normed_kernel(AddNormedLaunch p) {
  take_turn();
  float* branch = row_of(p.branch, blockIdx.x);
  float squares = 0;
  for (int64_t i = thread_index(); i < p.size; i += block_size()) squares += branch[i] * branch[i];
  const float factor =
      p.norm.factor(block_reduce(squares, Add(), shared_memory<ReduceRoom>()), p.size);
  for (int64_t i = thread_index(); i < p.size; i += block_size()) {
    row_of(p.rows, blockIdx.x)[i] += branch[i] * factor * p.norm.scale[i];
    branch[i] = 0;
  }
}

struct GateBf16Launch {
  const uint4* gates_and_ups;
  int64_t num_pieces;  // of eight elements, in a row of the output
  uint4* output;
};

__device__ uint32_t gate_pair(uint32_t gates, uint32_t ups) {
  return pack_bf16(silu(low_bf16(gates)) * low_bf16(ups), silu(high_bf16(gates)) * high_bf16(ups));
}

__global__ void gate_bf16_kernel(GateBf16Launch p) {
  take_turn();
  const int64_t piece = own_column();
  if (piece >= p.num_pieces) return;
  const uint4* row = p.gates_and_ups + blockIdx.x * (2 * p.num_pieces);
  const uint4 gates = row[piece];
  const uint4 ups = row[p.num_pieces + piece];
  p.output[blockIdx.x * p.num_pieces + piece] = {
      gate_pair(gates.x, ups.x), gate_pair(gates.y, ups.y), gate_pair(gates.z, ups.z),
      gate_pair(gates.w, ups.w)};
}

// In double, since an angle in f32 is off by hundredths of a radian at a million positions.
// Counting in half turns makes the range reduction exact and needs no stack.
__global__ void rotary_kernel(RotaryArgs args) {
  constexpr double kHalfTurnsPerRadian = 0.31830988618379067154;
  const int64_t half = args.frequencies.size();
  const int64_t row = global_index() / half;
  const int64_t pair = global_index() % half;
  if (row >= args.positions.size()) return;
  double sine = 0;
  double cosine = 0;
  sincospi(args.positions.address()[row] * args.frequencies.address()[pair] * kHalfTurnsPerRadian,
           &sine, &cosine);
  float* turns = args.turns.address() + row * 2 * half;
  turns[pair] = static_cast<float>(args.magnitude * cosine);
  turns[half + pair] = static_cast<float>(args.magnitude * sine);
}

struct RotateLaunch {
  RotateArgs args;
  NormView query_norm, key_norm;
  int num_turned;
};

// Turns the pairs of a lane's elements j and j + kHalf.
template <int kHalf, int kCount>
__device__ void turn(WarpRow<kCount>& x, const float* turns) {
  SFI_UNROLL
  for (int j = 0; j < kHalf; ++j) {
    const float cosine = turns[channel_of(j)];
    const float sine = turns[channel_of(kHalf + j)];
    const float first = x[j];
    const float second = x[kHalf + j];
    x[j] = first * cosine - second * sine;
    x[kHalf + j] = second * cosine + first * sine;
  }
}

template <int kCount>
__device__ void norm_and_turn(WarpRow<kCount>& x, const RotateLaunch& p, bool is_query) {
  const NormView norm = is_query ? p.query_norm : p.key_norm;
  if (norm.applies()) {
    const float factor = norm.factor(sum_of_squares(x), kCount * kWarpSize);
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j) x[j] = x[j] * factor * norm.scale[channel_of(j)];
  }
  const float* turns = p.args.turns.address() + int64_t{blockIdx.x} * p.num_turned;
  if (p.num_turned == kCount * kWarpSize) {
    turn<kCount / 2>(x, turns);
  } else if (p.num_turned > 0) {
    turn<1>(x, turns);
  }
  const QueryGrowth& growth = p.args.growth;
  if (!is_query || growth.rate == 0) return;
  const int num_periods = p.args.positions.address()[blockIdx.x] / growth.period;
  SFI_UNROLL
  for (float& value : x) value *= 1 + growth.rate * log1pf(static_cast<float>(num_periods));
}

// A warp for each query, key and value head of each row: norm, rotation and the write of KV in one.
template <int kDim>
__global__ void rotate_kernel(RotateLaunch p) {
  take_turn();
  constexpr int kCount = kDim / kWarpSize;
  const HeadShape& heads = p.args.heads;
  const int64_t row = blockIdx.x;
  const int head = static_cast<int>(blockIdx.y) * (kThreads / kWarpSize) + warp_index();
  if (head >= heads.num_heads + 2 * heads.num_kv_heads) return;
  const bool is_query = head < heads.num_heads;
  const bool is_value = head >= heads.num_heads + heads.num_kv_heads;
  const bool is_int8 = heads.kv_type == KvType::int8;
  const int kv_head =
      is_query ? head / heads.group_size() : (head - heads.num_heads) % heads.num_kv_heads;

  WarpRow<kCount> x;
  SFI_UNROLL
  for (int j = 0; j < kCount; ++j)
    x[j] = row_of(p.args.projected, row)[p.args.column_of(head) + channel_of(j)];
  float squared_norm = 0;
  if (!is_value) {
    norm_and_turn(x, p, is_query);
    if (is_int8 && !is_query) squared_norm = sum_of_squares(x);
    if (is_int8) mix_channels(x, p.args.key_factors.address() + kv_head * (kDim / 2), !is_query);
  }

  if (is_query) {
    float* to = p.args.queries.address() + row * heads.query_size() + head * kDim;
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j) to[channel_of(j)] = x[j];
    return;
  }
  const KvRows& kv = p.args.kv;
  Bf16* to = kv.data.address() + p.args.kv_offsets.address()[row] +
             (is_value ? kv.value_offset : 0) + kv_head * kv.head_stride;
  if (is_int8) {
    store_int8(x, squared_norm, to);
  } else {
    SFI_UNROLL
    for (int j = 0; j < kCount; ++j)
      to[channel_of(j)].bits = static_cast<uint16_t>(pack_bf16(x[j], 0));
  }
}

// A thread for each Chunk.
template <typename Chunk>
__global__ void copy_kv_kernel(CopyKvArgs args) {
  take_turn();
  constexpr int kChunkElements = sizeof(Chunk) / sizeof(Bf16);
  const int64_t chunks = args.row_size / kChunkElements;
  const int64_t index = global_index() / (2 * chunks);
  if (index >= args.moves.size()) return;
  const KvMove move = args.moves.address()[index];
  const int64_t is_value = global_index() / chunks % 2;
  const int64_t within = global_index() % chunks * kChunkElements;
  *reinterpret_cast<Chunk*>(args.to.data.address() + move.to + is_value * args.to.value_offset +
                            within) =
      *reinterpret_cast<const Chunk*>(args.from.data.address() + move.from +
                                      is_value * args.from.value_offset + within);
}

template <typename Chunk>
void copy_kv_by(const Context& context, const CopyKvArgs& args) {
  const int64_t bytes = args.moves.size() * 2 * args.row_size * int64_t{sizeof(Bf16)};
  launch_early(context, copy_kv_kernel<Chunk>, {ceil_div(bytes, kThreads * int64_t{sizeof(Chunk)})},
               kThreads, 0, args);
}

}  // namespace

void embed(const Context& context, const EmbedArgs& args) {
  const auto& [table, tokens, output, scale] = args;
  launch(context, embed_kernel, element_grid(output.count, table.columns), kThreads, 0,
         {Elements(table), table.scales(), table.columns, tokens.address(), output, scale});
}

void convert_rows(const Context& context, Rows input, int64_t size, const Norm* norm, DType type,
                  void* output) {
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(size, 4), kWarpSize), kMaxRowThreads);
  const bool is_wide = size % 4 == 0 && input.stride % 4 == 0 &&
                       reinterpret_cast<uintptr_t>(input.data.address()) % sizeof(Floats<4>) == 0 &&
                       reinterpret_cast<uintptr_t>(output) % sizeof(Floats<4>) == 0;
  launch_early(context, is_wide ? convert_kernel<4> : convert_kernel<1>, {input.count}, threads,
               sizeof(ReduceRoom), {input, size, NormView(norm), type, output});
}

void add_bias(const Context& context, const Weight& bias, float scale, Rows output) {
  launch(context, bias_kernel, element_grid(output.count, bias.columns), kThreads, 0,
         {Elements(bias), scale, bias.columns, output});
}

void gate(const Context& context, Rows ups, int64_t size, Rows output) {
  launch(context, gate_kernel, element_grid(output.count, size), kThreads, 0, {ups, size, output});
}

void apply_gates(const Context& context, const GateArgs& args) {
  launch_early(context, apply_gates_kernel, element_grid(args.values.count, args.runs.num_values()),
               kThreads, 0,
               {args.values, args.gates, args.activation, args.runs, Elements(args.thresholds)});
}

void add_normed(const Context& context, const AddNormedArgs& args) {
  const int64_t size = args.norm.scale.columns;
  launch_early(context, add_normed_kernel, {args.rows.count},
               std::min<int64_t>(round_up(size, kWarpSize), kMaxRowThreads), sizeof(ReduceRoom),
               {args.branch, args.rows, size, NormView(&args.norm)});
}

void gate_bf16(const Context& context, const Bf16* gates_and_ups, int64_t num_rows, int64_t size,
               Bf16* output) {
  const int64_t num_pieces = size * int64_t{sizeof(Bf16)} / int64_t{sizeof(uint4)};
  launch_early(context, gate_bf16_kernel, element_grid(num_rows, num_pieces), kThreads, 0,
               {reinterpret_cast<const uint4*>(gates_and_ups), num_pieces,
                reinterpret_cast<uint4*>(output)});
}

void rotary(const Context& context, const RotaryArgs& args) {
  launch(context, rotary_kernel,
         {ceil_div(args.positions.size() * args.frequencies.size(), kThreads)}, kThreads, 0, args);
}

void rotate(const Context& context, const RotateArgs& args) {
  if (args.projected.count == 0) return;
  const auto num_turned = static_cast<int>(args.num_turned());
  expect(num_turned == 0 || num_turned == 2 * kWarpSize || num_turned == args.heads.head_dim,
         "a rotation that has kernels");
  const int64_t num_heads = args.heads.num_heads + 2 * args.heads.num_kv_heads;
  with_head_size(args.heads.head_dim, [&](auto size) {
    launch_early(context, rotate_kernel<decltype(size)::value>,
                 element_grid(args.projected.count, num_heads * kWarpSize), kThreads, 0,
                 {args, NormView(args.query_norm), NormView(args.key_norm), num_turned});
  });
}

// Rows of int8 are aligned to only four bytes.
void copy_kv(const Context& context, const CopyKvArgs& args) {
  const bool is_wide = args.row_size * sizeof(Bf16) % sizeof(uint4) == 0;
  (is_wide ? copy_kv_by<uint4> : copy_kv_by<uint32_t>)(context, args);
}

}  // namespace sfi::cuda
