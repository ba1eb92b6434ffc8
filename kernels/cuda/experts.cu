// The experts: routing, the products of a few rows, and the weighted sum. No launch depends on
// which experts were chosen, so the host never learns that, and a recording serves any rows.
#include <array>

#include "kernels/cuda/experts.cuh"

namespace sfi::cuda {
namespace {

constexpr int kExpertWarps = 4;
constexpr int kExpertThreads = kExpertWarps * kWarpSize;
constexpr int kRouterRows = 4;  // of input, for a warp
// Fewer rows seldom share an expert, and would leave the tensor cores' tiles empty.
constexpr int64_t kMinGroupedRows = 9;

// Which of its kind the warp is, along the grid's second dimension.
__device__ int own_warp() { return static_cast<int>(blockIdx.y) * kExpertWarps + warp_index(); }

struct RouteLaunch {
  Elements router, bias;  // the second may have no data
  int num_rows, num_experts, size;
  Routing routing;
  const float* inputs;  // [row][size]
  float* logits;        // [row][expert]
  int32_t* experts;     // [choice]
  float* weights;       // [choice]
};

// Past the last row or expert, a warp repeats it and writes nothing.
template <typename T>
__global__ void __launch_bounds__(kExpertThreads, 1) router_kernel(RouteLaunch p) {
  const int first_row = static_cast<int>(blockIdx.x) * kRouterRows;
  const int first_expert = own_warp() * kWarpLines;
  if (first_expert >= p.num_experts) return;
  const float* inputs[kRouterRows];
  const T* lines[kWarpLines];
  SFI_UNROLL
  for (int i = 0; i < kRouterRows; ++i) {
    inputs[i] = p.inputs + int64_t{p.size} * std::min(first_row + i, p.num_rows - 1);
  }
  SFI_UNROLL
  for (int line = 0; line < kWarpLines; ++line) {
    lines[line] = static_cast<const T*>(p.router.data) +
                  int64_t{p.size} * std::min(first_expert + line, p.num_experts - 1);
  }
  float sums[kRouterRows][kWarpLines] = {};
  warp_dots(inputs, lines, p.size, sums, [](int /*line*/, int /*column*/) { return 1.0F; });
  SFI_UNROLL
  for (int i = 0; i < kRouterRows; ++i) {
    SFI_UNROLL
    for (int line = 0; line < kWarpLines; ++line) {
      if (lane_index() != 0 || first_row + i >= p.num_rows || first_expert + line >= p.num_experts)
        continue;
      p.logits[int64_t{first_row + i} * p.num_experts + first_expert + line] =
          sums[i][line] + (p.bias.data == nullptr ? 0 : p.bias[first_expert + line]);
    }
  }
}

// A warp for each row. Experts are ranked as integers that all differ, whatever their logits, so
// each round finds a real one that no earlier round took.
__global__ void choose_kernel(RouteLaunch p) {
  const int64_t row = global_index() / kWarpSize;
  if (row >= p.num_rows) return;
  const float* logits = p.logits + row * p.num_experts;
  const int64_t first_choice = row * p.routing.num_chosen;
  RankedCandidate ceiling = UINT64_MAX;
  float highest = 0;
  for (int rank = 0; rank < p.routing.num_chosen; ++rank) {
    RankedCandidate best = 0;
    for (int expert = lane_index(); expert < p.num_experts; expert += kWarpSize) {
      const RankedCandidate ranked = rank_candidate(logits[expert], expert);
      if (ranked <= ceiling && ranked > best) best = ranked;
    }
    best = warp_reduce(best, Max());
    ceiling = best - 1;
    if (rank == 0) highest = score_of(best);
    if (rank % kWarpSize == lane_index()) p.experts[first_choice + rank] = position_of(best);
  }

  float sum = 0;
  for (int expert = lane_index(); expert < p.num_experts; expert += kWarpSize) {
    const bool is_chosen = rank_candidate(logits[expert], expert) > ceiling;
    if (is_chosen || !p.routing.normalize) sum += expf(logits[expert] - highest);
  }
  sum = warp_reduce(sum, Add());
  for (int rank = lane_index(); rank < p.routing.num_chosen; rank += kWarpSize) {
    p.weights[first_choice + rank] = expf(logits[p.experts[first_choice + rank]] - highest) / sum;
  }
}

struct ChoiceLaunch {
  ExpertProduct product;  // its inputs and outputs are f32
  const int32_t* experts;
};

constexpr int outputs_per_warp(bool is_gated) { return is_gated ? kWarpLines / 2 : kWarpLines; }

// A warp for a few outputs of one choice. The grid's first dimension is the choice, so those that
// share an expert read the same weights at about the same time.
template <typename T, bool kGated>
__global__ void __launch_bounds__(kExpertThreads) choice_kernel(ChoiceLaunch launched) {
  constexpr int kOutputs = outputs_per_warp(kGated);
  const ExpertProduct& p = launched.product;
  const int choice = static_cast<int>(blockIdx.x);
  const int first = own_warp() * kOutputs;
  if (first >= p.num_outputs) return;
  const int expert = launched.experts[choice];
  const float* const input[] = {static_cast<const float*>(p.inputs) +
                                int64_t{choice / p.choices_per_input} * p.size};
  const T* lines[kWarpLines];
  SFI_UNROLL
  for (int line = 0; line < kWarpLines; ++line) {
    lines[line] =
        p.row<T>(line >= kOutputs, expert, std::min(first + line % kOutputs, p.num_outputs - 1));
  }
  float sums[1][kWarpLines] = {};
  const auto first_scales = p.scales<T>(false, expert);
  const auto up_scales = kGated ? p.scales<T>(true, expert) : first_scales;
  warp_dots(input, lines, p.size, sums, [&](int line, int column) {
    const int output = std::min(first + line % kOutputs, p.num_outputs - 1);
    return line >= kOutputs ? up_scales.at(output, column) : first_scales.at(output, column);
  });
  float* outputs = static_cast<float*>(p.outputs) + int64_t{choice} * p.num_outputs;
  SFI_UNROLL
  for (int i = 0; i < kOutputs; ++i) {
    if (lane_index() != 0 || first + i >= p.num_outputs) continue;
    const float sum = sums[0][i] * p.scale<T>(false, expert, first + i);
    if constexpr (kGated) {
      const float up = sums[0][kOutputs + i] * p.scale<T>(true, expert, first + i);
      outputs[first + i] = p.finish(expert, first + i, sum, up);
    } else {
      outputs[first + i] = p.finish(expert, first + i, sum);
    }
  }
}

struct SumLaunch {
  Rows rows;
  int size, num_chosen;
  const float* outputs;  // [choice][size]
  const float* weights;
  float scale;
};

// A thread for each element, which adds a row's experts from the best on.
__global__ void expert_sum_kernel(SumLaunch p) {
  const int64_t row = global_index() / p.size;
  const int64_t column = global_index() % p.size;
  if (row >= p.rows.count) return;
  float value = row_of(p.rows, row)[column];
  for (int64_t choice = row * p.num_chosen; choice < (row + 1) * p.num_chosen; ++choice) {
    value += p.scale * p.weights[choice] * p.outputs[choice * p.size + column];
  }
  row_of(p.rows, row)[column] = value;
}

void route(const Context& context, const RouteLaunch& p) {
  with_elements(p.router.type, p.router.data, [&]<typename T>(const T* /*elements*/) {
    launch(context, router_kernel<T>,
           {ceil_div(p.num_rows, kRouterRows), ceil_div(p.num_experts, kExpertWarps * kWarpLines)},
           kExpertThreads, 0, p);
  });
  launch(context, choose_kernel, {ceil_div(p.num_rows, kExpertWarps)}, kExpertThreads, 0, p);
}

void multiply_choices(const Context& context, const ExpertProduct& product, const int32_t* experts,
                      int num_choices) {
  const bool is_gated = product.ups.data != nullptr;
  const Grid grid{num_choices,
                  ceil_div(product.num_outputs, kExpertWarps * outputs_per_warp(is_gated))};
  const auto launch_for = [&]<typename T>(const T* /*elements*/) {
    launch(context, is_gated ? choice_kernel<T, true> : choice_kernel<T, false>, grid,
           kExpertThreads, 0, {product, experts});
  };
  if (product.matrices.type == DType::mxfp4) {
    launch_for(static_cast<const Fp4Pair*>(product.matrices.data));
  } else {
    with_elements(product.matrices.type, product.matrices.data, launch_for);
  }
}

// Parts of the scratch, with the given numbers of 32-bit words.
template <size_t kCount>
std::array<float*, kCount> cut_scratch(const Context& context, const int64_t (&sizes)[kCount]) {
  constexpr int64_t kAlignment = 64;
  int64_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, kAlignment);
  std::array<float*, kCount> parts{context.scratch_for<float>(total)};
  for (size_t i = 1; i < kCount; ++i) parts[i] = parts[i - 1] + round_up(sizes[i - 1], kAlignment);
  return parts;
}

}  // namespace

void mix_experts(const Context& context, const ExpertArgs& args) {
  const Experts& experts = args.experts;
  const DType type = experts.gates[0].matrix.type;
  const int64_t rows = args.rows.count;
  const int64_t choices = rows * args.routing.num_chosen;
  expect(choices <= INT32_MAX, "choices that 32 bits can number");
  const auto num_rows = static_cast<int>(rows);
  const auto num_choices = static_cast<int>(choices);
  const auto num_experts = static_cast<int>(experts.router.matrix.rows);
  const auto hidden = static_cast<int>(experts.router.matrix.columns);
  const auto inner_size = static_cast<int>(experts.gates[0].matrix.rows);
  const auto [inputs, logits, chosen, weights, inner, outputs, counts] =
      cut_scratch(context, {rows * hidden, rows * num_experts, choices, choices,
                            choices * inner_size, choices * hidden, int64_t{num_experts}});
  auto* chosen_experts = reinterpret_cast<int32_t*>(chosen);

  convert_rows(context, args.rows, hidden, &args.norm, DType::f32, inputs);
  route(context, {Elements(experts.router.matrix), Elements(experts.router.bias), num_rows,
                  num_experts, hidden, args.routing, inputs, logits, chosen_experts, weights});

  const ExpertProduct gate_up{Elements(experts.gates[0].matrix),
                              Elements(experts.ups[0].matrix),
                              inner_size,
                              hidden,
                              inputs,
                              args.routing.num_chosen,
                              inner,
                              Elements(experts.gates[0].bias),
                              Elements(experts.ups[0].bias),
                              experts.gating};
  const ExpertProduct down{
      Elements(experts.downs[0].matrix), {}, hidden, inner_size, inner, 1, outputs,
      Elements(experts.downs[0].bias)};
  if (rows >= kMinGroupedRows && type != DType::f32 && hidden % kWideElements == 0 &&
      inner_size % kWideElements == 0) {
    // The groups and the rounded rows replace what only the routing needed.
    const ExpertGroups groups{num_experts, num_rows, reinterpret_cast<int32_t*>(counts),
                              reinterpret_cast<int32_t*>(logits)};
    group_choices(context, chosen_experts, num_choices, groups);
    convert_rows(context, args.rows, hidden, &args.norm, operand_type(type), inputs);
    multiply_groups(context, gate_up, groups);
    multiply_groups(context, down, groups);
  } else {
    multiply_choices(context, gate_up, chosen_experts, num_choices);
    multiply_choices(context, down, chosen_experts, num_choices);
  }
  launch(context, expert_sum_kernel, {ceil_div(rows * hidden, kExpertThreads)}, kExpertThreads, 0,
         {args.rows, hidden, args.routing.num_chosen, outputs, weights, args.scale});
}

}  // namespace sfi::cuda
