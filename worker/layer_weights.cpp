#include "worker/layer_weights.h"

namespace sfi {
namespace {

using HostStack = std::vector<const HostWeight*>;

// Either all have a bias, or none.
std::vector<Projection> load_projections(Device& device, const HostStack& stack) {
  std::vector<HostTensor> matrices, biases;
  for (const HostWeight* weight : stack) {
    matrices.push_back(weight->values);
    if (weight->bias) biases.push_back(*weight->bias);
  }
  std::vector<Projection> loaded;
  for (const Weight& matrix : device.load_stack(matrices)) loaded.push_back({matrix});
  if (biases.empty()) return loaded;
  for (size_t i = 0; const Weight& bias : device.load_stack(biases)) loaded[i++].bias = bias;
  return loaded;
}

// The quickest products take up to three matrices, of one type.
std::vector<HostStack> stack_inputs(std::span<const HostWeight> weights) {
  std::vector<HostStack> stacks;
  for (const HostWeight& weight : weights) {
    if (weight.spec.role < Role::query || weight.spec.role > Role::delta_decay) continue;
    if (stacks.empty() || stacks.back().size() == 3 ||
        stacks.back().front()->values.type != weight.values.type)
      stacks.emplace_back();
    stacks.back().push_back(&weight);
  }
  return stacks;
}

Experts load_experts(Device& device, const HostWeights& weights, int layer, const Gating& gating) {
  const auto load = [&](Role role) {
    HostStack stack;
    for (const HostWeight& weight : weights.of_layer(layer)) {
      if (weight.spec.role == role) stack.push_back(&weight);
    }
    return load_projections(device, stack);
  };
  return {load(Role::router)[0], load(Role::expert_gate), load(Role::expert_up),
          load(Role::expert_down), gating};
}

}  // namespace

LayerWeights LayerWeights::load(Device& device, const ModelConfig& config,
                                const HostWeights& weights, int layer) {
  const auto tensor = [&](Role role) { return device.load(weights.at(role, layer).values); };
  const auto norm = [&](Role role) { return Norm{tensor(role), config.norm_epsilon}; };
  const auto any_norm = [&](Role role) {
    return weights.find(role, layer) != nullptr ? std::optional(norm(role)) : std::nullopt;
  };
  const auto projections = [&](auto... roles) {
    return load_projections(device, {&weights.at(roles, layer)...});
  };
  const LayerSpec& spec = config.layers[layer];
  LayerWeights loaded{.attention_norm = norm(Role::attention_norm),
                      .mlp_norm = norm(Role::mlp_norm),
                      .attention_output_norm = any_norm(Role::attention_output_norm),
                      .mlp_output_norm = any_norm(Role::mlp_output_norm),
                      .query_norm = any_norm(Role::query_norm),
                      .key_norm = any_norm(Role::key_norm),
                      .output = projections(Role::output)[0]};
  for (const HostStack& stack : stack_inputs(weights.of_layer(layer)))
    loaded.inputs.push_back(load_projections(device, stack));
  if (spec.mixer == Mixer::delta) {
    loaded.delta = {tensor(Role::delta_taps), tensor(Role::delta_log_rates),
                    tensor(Role::delta_decay_bias), norm(Role::delta_norm)};
  }
  if (spec.mlp) {
    loaded.mlp = {projections(Role::gate, Role::up), projections(Role::down)[0]};
    if (spec.mlp->is_weighed) loaded.mlp->router = projections(Role::mlp_router)[0];
  }
  if (spec.experts) loaded.experts = load_experts(device, weights, layer, spec.experts->gating);
  if (spec.attention.has_sinks) loaded.sinks = tensor(Role::sinks);
  return loaded;
}

}  // namespace sfi
