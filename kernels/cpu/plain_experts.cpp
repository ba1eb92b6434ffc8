#include <numeric>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

Rows as_row(std::vector<float>& values) {
  return {{values.data(), std::ssize(values)}, 1, std::ssize(values)};
}

std::vector<int> best_first(std::vector<float> logits) {
  std::ranges::replace_if(logits, [](float logit) { return std::isnan(logit); }, kMinusInfinity);
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

}  // namespace

void PlainDevice::mix_experts(const ExpertArgs& args) {
  const Experts& experts = args.experts;
  const auto project = [&](std::vector<float>& from, const Projection& projection,
                           std::vector<float>& to) {
    PlainDevice::linear(
        {as_row(from), nullptr, {&projection, 1}, Combine::concatenate, as_row(to)});
  };
  std::vector<float> input(experts.router.matrix.columns);
  std::vector<float> logits(experts.router.matrix.rows);
  std::vector<float> inner(experts.gates[0].matrix.rows), ups(inner.size());
  std::vector<float> output(input.size());
  const size_t num_summed = args.routing.normalize ? args.routing.num_chosen : logits.size();
  for (int64_t index = 0; index < args.rows.count; ++index) {
    float* row = row_of(args.rows, index);
    apply_norm(args.norm, row, input.data());
    project(input, experts.router, logits);
    const std::vector<int> order = best_first(logits);
    const auto odds = [&](int expert) {
      return std::exp(double{logits[expert]} - logits[order[0]]);
    };
    double sum = 0;
    for (const int expert : std::span(order).first(num_summed)) sum += odds(expert);

    for (const int expert : std::span(order).first(args.routing.num_chosen)) {
      project(input, experts.gates[expert], inner);
      project(input, experts.ups[expert], ups);
      for (size_t i = 0; i < inner.size(); ++i) {
        const float gate = experts.gating.gate(inner[i]);
        inner[i] = gate * sigmoid(experts.gating.gain * gate) * experts.gating.up(ups[i]);
      }
      project(inner, experts.downs[expert], output);
      const auto weight = static_cast<float>(args.scale * odds(expert) / sum);
      for (size_t i = 0; i < output.size(); ++i) row[i] += weight * output[i];
    }
  }
}

}  // namespace sfi::cpu
