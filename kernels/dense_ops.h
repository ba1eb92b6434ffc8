// Arguments of the operations that treat each row alone. Activations are f32.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/numbers.h"
#include "kernels/memory.h"
#include "model/config.h"

namespace sfi {

// A read-only, row-major matrix on the device. A vector has one row. Copies share the memory.
struct Weight {
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  std::shared_ptr<const void> data;
  int scale_shift = kScalePerRow;

  Scales scales() const { return Scales::of(type, data.get(), rows, columns, scale_shift); }
  Fp4Scales fp4_scales() const { return Fp4Scales::of(data.get(), rows, columns); }
};

struct Projection {
  Weight matrix;  // [outputs, inputs]
  std::optional<Weight> bias;
};

// RMSNorm.
struct Norm {
  Weight scale;
  float epsilon = 0;
};

// `count` rows that start `stride` floats apart.
struct Rows {
  DeviceSpan<float> data;
  int64_t count = 0;
  int64_t stride = 0;

  Rows slice(int64_t first, int64_t num_rows) const {
    expect(first + num_rows <= count, "rows that are there");
    const DeviceSpan<float> rest = data.subspan(first * stride);
    return {rest.first(std::min(num_rows * stride, rest.size())), num_rows, stride};
  }
  // There must be at least one row.
  Rows from_column(int64_t column) const { return {data.subspan(column), count, stride}; }
};

enum class Combine : uint8_t {
  concatenate,  // output = the projections, side by side
  add,          // output += the one projection
  gate,         // output = silu(first projection) * second projection
};

struct EmbedArgs {
  const Weight& table;
  DeviceSpan<const Token> tokens;  // a negative one gives a row of zeros
  Rows output;
  float scale = 1;
};

struct LinearArgs {
  Rows input;
  const Norm* norm = nullptr;  // applied to the input first
  std::span<const Projection> projections;
  Combine combine = Combine::concatenate;
  Rows output;
  float scale = 1;  // multiplies each projection's result, with its bias
};

// rows += scale * down(silu(gate(norm(rows))) * up(norm(rows))).
struct MlpArgs {
  Rows rows;
  const Norm& norm;
  std::span<const Projection, 2> gate_up;
  const Projection& down;
  Rows inner;  // scratch for the gated activations
  float scale = 1;

  LinearArgs first_half() const { return {rows, &norm, gate_up, Combine::gate, inner}; }
  LinearArgs second_half() const { return {inner, nullptr, {&down, 1}, Combine::add, rows, scale}; }
};

enum class Activation : uint8_t { sigmoid, gelu };

// GELU's tanh form is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
inline constexpr float kGeluLinear = 1.5957691F, kGeluCubic = 0.07135482F;

// A row's values are runs that lie end to end.
struct GateRuns {
  int64_t size = 0;
  int64_t count = 1;
  int64_t gate_stride = 0;  // from one run's gates to the next's
  bool share_gate = false;  // whether a run has one gate for all its values

  constexpr int64_t num_values() const { return count * size; }
  constexpr int64_t gate_of(int64_t column) const {
    return column / size * gate_stride + (share_gate ? 0 : column % size);
  }
};

// Multiplies values by the activation of their gates.
struct GateArgs {
  Rows values, gates;
  Activation activation = Activation::sigmoid;
  GateRuns runs;
  std::optional<Weight> thresholds;  // for runs that share a gate: each is taken from its run's
};

// rows += norm(branch), and then branch = 0.
struct AddNormedArgs {
  Rows branch;
  const Norm& norm;
  Rows rows;
};

// The weights of one mixture-of-experts layer. A vector has a projection of the same shape for each
// expert. Its matrices come from one `load_stack` and have one `scale_shift`; its biases, if it has
// any, come from another. All matrices have the same type, but the router's has no scales.
struct Experts {
  Projection router;                   // [experts, hidden]
  std::vector<Projection> gates, ups;  // [inner, hidden]
  std::vector<Projection> downs;       // [hidden, inner]
  Gating gating;
};

// rows += the weighted sum of the MLPs of the experts that each row is routed to. The router's
// operands are not rounded, and a tie goes to the expert with the lower index. A row that is not
// finite may go to any experts, and does not affect other rows.
struct ExpertArgs {
  Rows rows;
  const Norm& norm;  // applied to the input of the router and of the experts
  const Experts& experts;
  Routing routing;
  float scale = 1;  // multiplies the sum
};

// Packs rows for transfer between GPUs: the first `num_narrow` values of each become bf16, and the
// rest of its stride stays f32. Both counts are multiples of 4.
struct PackArgs {
  Rows rows;
  int64_t num_narrow = 0;
  DeviceBytes packed;

  constexpr int64_t row_bytes() const { return 2 * num_narrow + 4 * (rows.stride - num_narrow); }
  constexpr int64_t packed_bytes() const { return rows.count * row_bytes(); }
};

struct RotaryArgs {
  DeviceSpan<const int32_t> positions;   // [rows]
  DeviceSpan<const double> frequencies;  // [pairs]
  double magnitude = 1;
  DeviceSpan<float> turns;  // written: [rows][cosines, sines][pairs]
};

}  // namespace sfi
