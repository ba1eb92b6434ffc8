#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

double element(const Weight& weight, int64_t index) {
  return with_elements(weight.type, weight.data.get(),
                       [&](const auto* elements) { return to_float(elements[index]); });
}

double project(const Projection& projection, int64_t output, const std::vector<float>& input) {
  const Weight& matrix = projection.matrix;
  const Scales scales = matrix.scales();
  double sum = 0;
  with_elements(matrix.type, matrix.data.get(), [&](const auto* elements) {
    for (int64_t i = 0; i < matrix.columns; ++i) {
      sum +=
          double{to_float(elements[output * matrix.columns + i])} * scales.at(output, i) * input[i];
    }
  });
  return sum + (projection.bias ? element(*projection.bias, output) : 0);
}

}  // namespace

void PlainDevice::linear(const LinearArgs& args) {
  const Projection& first = args.projections[0];
  threads_.for_each(args.input.count, [&](int64_t row, Scratch&) {
    std::vector<float> input(row_of(args.input, row),
                             row_of(args.input, row) + first.matrix.columns);
    if (args.norm != nullptr) apply_norm(*args.norm, input.data(), input.data());
    float* output = row_of(args.output, row);
    if (args.combine == Combine::gate) {
      for (int64_t i = 0; i < first.matrix.rows; ++i) {
        const double gate = args.scale * project(first, i, input);
        const double up = args.scale * project(args.projections[1], i, input);
        output[i] = static_cast<float>(gate / (1 + std::exp(-gate)) * up);
      }
      return;
    }
    for (const Projection& projection : args.projections) {
      for (int64_t i = 0; i < projection.matrix.rows; ++i, ++output) {
        const double before = args.combine == Combine::add ? *output : 0;
        *output = static_cast<float>(before + args.scale * project(projection, i, input));
      }
    }
  });
}

void PlainDevice::mlp(const MlpArgs& args) {
  linear(args.first_half());
  linear(args.second_half());
}

}  // namespace sfi::cpu
