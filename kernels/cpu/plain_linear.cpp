#include <utility>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

double project(const Projection& projection, int64_t output, const std::vector<float>& input) {
  const Weight& matrix = projection.matrix;
  const Scales scales = matrix.scales();
  double sum = projection.bias ? element_of(*projection.bias, output) : 0;
  if (matrix.type == DType::mxfp4) {
    const auto* pairs = static_cast<const Fp4Pair*>(matrix.data.get());
    for (int i = 0; i < matrix.columns; ++i) {
      sum += double{fp4_element(pairs, output * matrix.columns + i)} *
             matrix.fp4_scales().at(output, i) * input[i];
    }
    return sum;
  }
  with_elements(matrix.type, matrix.data.get(), [&](const auto* elements) {
    for (int64_t i = 0; i < matrix.columns; ++i) {
      sum +=
          double{to_float(elements[output * matrix.columns + i])} * scales.at(output, i) * input[i];
    }
  });
  return sum;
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

void PlainDevice::apply_gates(const GateArgs& args) {
  for (int64_t row = 0; row < args.values.count; ++row) {
    for (int64_t i = 0; i < args.runs.num_values(); ++i)
      row_of(args.values, row)[i] *= gate_factor(args, row, i);
  }
}

void PlainDevice::add_normed(const AddNormedArgs& args) {
  threads_.for_ranges(args.rows.count, 16, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t row = begin; row < end; ++row) {
      float* branch = row_of(args.branch, row);
      float* sums = row_of(args.rows, row);
      apply_norm(args.norm, branch, branch);
      for (int64_t i = 0; i < args.norm.scale.columns; ++i)
        sums[i] += std::exchange(branch[i], 0.0F);
    }
  });
}

}  // namespace sfi::cpu
