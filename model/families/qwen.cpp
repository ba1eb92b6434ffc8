// Qwen2 has biases on its queries, keys and values. Qwen3 has norms on its queries and keys.
#include "model/families/decoder.h"

namespace sfi {
namespace {

// The layers from `max_window_layers` on have the window, unless the config lists the layers'
// types.
ModelConfig read_dense_qwen(const ConfigFile& config, std::optional<int64_t> head_dim) {
  ModelConfig model = read_decoder(config, {.head_dim = head_dim, .has_window_switch = true});
  if (!config.find("layer_types") && config.boolean_or("use_sliding_window", false) &&
      config.find("sliding_window") &&
      config.integer_or("max_window_layers", 0, 0, INT64_MAX) < model.num_layers()) {
    refuse_sliding_window(config);
  }
  for (LayerSpec& layer : model.layers) layer.mlp = read_mlp(config, "intermediate_size");
  return model;
}

// Published checkpoints have three tensors for each expert. transformers can also save the two that
// it computes with, which hold all of a layer's experts.
void name_qwen_experts(TensorNames& names) {
  names[Role::router] = {{"mlp.gate.weight"}};
  names[Role::expert_gate] = {{"mlp.experts.{}.gate_proj.weight"},
                              {"mlp.experts.gate_up_proj", 0, 2}};
  names[Role::expert_up] = {{"mlp.experts.{}.up_proj.weight"}, {"mlp.experts.gate_up_proj", 1, 2}};
  names[Role::expert_down] = {{"mlp.experts.{}.down_proj.weight"}, {"mlp.experts.down_proj"}};
}

}  // namespace

ModelConfig read_qwen2(const ConfigFile& config) {
  ModelConfig model = read_dense_qwen(config, std::nullopt);
  for (LayerSpec& layer : model.layers) {
    layer.attention.qkv_bias = true;
    layer.attention.output_bias = false;
  }
  return model;
}

ModelConfig read_qwen3(const ConfigFile& config) {
  ModelConfig model = read_dense_qwen(config, 128);
  for (LayerSpec& layer : model.layers) layer.attention.qk_norm = true;
  return model;
}

ModelConfig read_qwen3_moe(const ConfigFile& config) {
  ModelConfig model = read_decoder(config, {.has_window_switch = true});
  // Its window covers every layer, whatever the other settings say.
  if (config.boolean_or("use_sliding_window", false)) refuse_sliding_window(config);
  add_qwen_experts(config, config.boolean_or("norm_topk_prob", false), model);
  for (LayerSpec& layer : model.layers) layer.attention.qk_norm = true;
  return model;
}

void add_qwen_experts(const ConfigFile& config, bool normalize, ModelConfig& model) {
  const ExpertSpec experts = read_experts(config, "moe_intermediate_size", normalize);
  const int64_t step = config.integer_or("decoder_sparse_step", 1, 1, kMaxLayers);
  for (int64_t index = step - 1; index < model.num_layers(); index += step)
    model.layers[index].experts = experts;
  if (const auto dense_layers = config.find("mlp_only_layers")) {
    for (const int32_t index : dense_layers->integers(0, model.num_layers() - 1))
      model.layers[index].experts.reset();
  }
  for (LayerSpec& layer : model.layers) {
    if (!layer.experts) layer.mlp = read_mlp(config, "intermediate_size");
  }
  name_qwen_experts(model.tensor_names);
}

}  // namespace sfi
