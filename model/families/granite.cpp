// Granite is Llama with four multipliers. Its later forms add experts, and an MLP beside them.
#include "model/families/decoder.h"

namespace sfi {
namespace {

// `attention_multiplier` takes the place of the usual scale, and is 1 if it is absent.
ModelConfig with_multipliers(const ConfigFile& config, ModelConfig model) {
  const auto read = [&](const char* key) {
    return static_cast<float>(config.number_or(key, 1, 1e-6, 1e6));
  };
  model.embedding_scale = read("embedding_multiplier");
  model.logit_scale = 1 / read("logits_scaling");
  for (LayerSpec& layer : model.layers) {
    layer.attention.scale = read("attention_multiplier");
    layer.residual_scale = read("residual_multiplier");
  }
  return model;
}

// The first name of each is the published one, and the second is the one that transformers computes
// with.
void add_granite_experts(const ConfigFile& config, ModelConfig& model) {
  const ExpertSpec experts = read_experts(config, "intermediate_size", true);
  for (LayerSpec& layer : model.layers) layer.experts = experts;
  const auto half = [](int part) {
    return std::vector<TensorName>{{"block_sparse_moe.input_linear.weight", part, 2},
                                   {"block_sparse_moe.experts.gate_up_proj", part, 2}};
  };
  TensorNames& names = model.tensor_names;
  names[Role::router] = {{"block_sparse_moe.router.layer.weight"},
                         {"block_sparse_moe.router.weight"}};
  names[Role::expert_gate] = half(0);
  names[Role::expert_up] = half(1);
  names[Role::expert_down] = {{"block_sparse_moe.output_linear.weight"},
                              {"block_sparse_moe.experts.down_proj"}};
}

}  // namespace

ModelConfig read_granite(const ConfigFile& config) {
  return with_multipliers(config, read_llama(config));
}

ModelConfig read_granitemoe(const ConfigFile& config) {
  ModelConfig model = with_multipliers(config, read_decoder(config));
  add_granite_experts(config, model);
  return model;
}

ModelConfig read_granitemoehybrid(const ConfigFile& config) {
  if (!config.find("layer_types"))
    config.reject("has no 'layer_types', so its layers are Mamba layers, which are not supported");
  ModelConfig model = with_multipliers(config, read_decoder(config));
  if (config.at("num_local_experts").integer(0, kMaxExperts) > 0)
    add_granite_experts(config, model);
  for (LayerSpec& layer : model.layers) {
    layer.attention.rotates = config.string_or("position_embedding_type", "nope") == "rope";
    layer.mlp = read_mlp(config, "shared_intermediate_size");
  }
  model.tensor_names[Role::gate] = {{"shared_mlp.input_linear.weight", 0, 2}};
  model.tensor_names[Role::up] = {{"shared_mlp.input_linear.weight", 1, 2}};
  model.tensor_names[Role::down] = {{"shared_mlp.output_linear.weight"}};
  return model;
}

}  // namespace sfi
