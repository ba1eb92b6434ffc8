// DeltaNet one row at a time, and the copies of states.
#include <cstring>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

void set_length(std::span<double> values, double length) {
  double squares = kDeltaNormEpsilon;
  for (const double value : values) squares += value * value;
  for (double& value : values) value *= length / std::sqrt(squares);
}

// Takes one row into the head's state, and writes its output.
void step_delta(const DeltaArgs& args, const DeltaHead& head, const float* inputs,
                std::vector<double>& state, float* output) {
  const DeltaShape& shape = args.shape;
  const int64_t num_channels = shape.num_channels();
  const int64_t first_input = int64_t{shape.key_dim} * shape.value_dim;
  for (int32_t i = 0; i < num_channels; ++i) state.push_back(inputs[head.column_of(i)]);
  std::vector<double> mixed(num_channels);
  for (int32_t i = 0; i < num_channels; ++i) {
    for (int64_t tap = 0; tap < shape.num_taps; ++tap) {
      mixed[i] += state[first_input + tap * num_channels + i] *
                  element_of(args.weights.taps, int64_t{head.taps_of(i)} * shape.num_taps + tap);
    }
    mixed[i] /= 1 + std::exp(-mixed[i]);
  }
  state.erase(state.begin() + first_input, state.begin() + first_input + num_channels);
  const std::span query = std::span(mixed).first(shape.key_dim);
  const std::span key = std::span(mixed).subspan(shape.key_dim, shape.key_dim);
  const std::span value = std::span(mixed).last(shape.value_dim);
  set_length(query, 1 / std::sqrt(shape.key_dim));
  set_length(key, 1);

  const double kept = kept_share(args.weights, head, inputs);
  const double beta = sigmoid(inputs[head.beta]);
  for (int64_t j = 0; j < shape.value_dim; ++j) {
    double known = 0, sum = 0;
    for (int64_t i = 0; i < shape.key_dim; ++i)
      known += kept * state[i * shape.value_dim + j] * key[i];
    for (int64_t i = 0; i < shape.key_dim; ++i) {
      double& element = state[i * shape.value_dim + j];
      element = kept * element + beta * key[i] * (value[j] - known);
      sum += element * query[i];
    }
    output[j] = static_cast<float>(sum);
  }
  apply_norm(args.weights.norm, output, output);
  for (int64_t j = 0; j < shape.value_dim; ++j)
    output[j] *= inputs[head.gate + j] * sigmoid(inputs[head.gate + j]);
}

}  // namespace

void PlainDevice::run_delta(const DeltaArgs& args) {
  const DeltaShape& shape = args.shape;
  threads_.for_each(args.runs.size() * shape.num_value_heads(), [&](int64_t task, Scratch&) {
    const DeltaRun& run = args.runs.address()[task / shape.num_value_heads()];
    if (run.num_rows == 0) return;
    const auto index = static_cast<int32_t>(task % shape.num_value_heads());
    const DeltaHead head = args.head(index);
    const float* before = args.states.piece(run.from, index);
    std::vector<double> state(before, before + shape.state_size());
    for (int64_t i = 0; i < run.num_rows + run.num_repeats; ++i) {
      float* output = row_of(args.outputs, run.first_row + i) + int64_t{index} * shape.value_dim;
      if (i < run.num_rows) {
        step_delta(args, head, row_of(args.inputs, run.first_row + i), state, output);
      } else {
        std::copy_n(output - args.outputs.stride, shape.value_dim, output);
      }
    }
    if (run.to < 0) return;
    std::ranges::transform(state, args.states.piece(run.to, index),
                           [](double value) { return static_cast<float>(value); });
  });
}

void PlainDevice::copy_blocks(const CopyBlocksArgs& args) {
  constexpr int64_t kFloatsPerTask = 32 * kKiB;
  const int64_t num_parts =
      std::clamp<int64_t>(args.most_floats / kFloatsPerTask, 1, threads_.count());
  const int64_t grain =
      std::max<int64_t>(kFloatsPerTask / std::max<int64_t>(args.most_floats, 1), 1);
  threads_.for_ranges(
      args.moves.size() * num_parts, grain, [&](int64_t begin, int64_t end, Scratch&) {
        for (int64_t task = begin; task < end; ++task) {
          const BlockMove& move = args.moves.address()[task / num_parts];
          const size_t bytes = move.width * sizeof(float);
          for (int64_t row = task % num_parts; row < move.num_rows; row += num_parts) {
            float* to = args.to.address() + move.to + row * move.to_stride;
            if (move.from < 0) {
              std::memset(to, 0, bytes);
            } else {
              std::memcpy(to, args.from.address() + move.from + row * move.from_stride, bytes);
            }
          }
        }
      });
}

}  // namespace sfi::cpu
