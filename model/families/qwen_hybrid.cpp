// Qwen3-Next and Qwen3.5 have three Gated DeltaNet layers for each one of gated attention. Their
// mixtures of experts have a shared expert, with a weight of its own.
#include <nlohmann/json.hpp>

#include "model/families/decoder.h"

namespace sfi {
namespace {

DeltaShape read_delta(const ConfigFile& config, bool is_grouped) {
  const auto read = [&](const char* key, int64_t most) {
    return static_cast<int32_t>(config.at(key).integer(1, most));
  };
  const int32_t num_key_heads = read("linear_num_key_heads", 1024);
  const int32_t num_value_heads = read("linear_num_value_heads", 1024);
  if (num_value_heads % num_key_heads != 0)
    config.at("linear_num_value_heads").reject_as_not("a multiple of linear_num_key_heads");
  return {num_key_heads,
          num_value_heads / num_key_heads,
          read("linear_key_head_dim", 512),
          read("linear_value_head_dim", 512),
          read("linear_conv_kernel_dim", 16),
          is_grouped};
}

TensorNames delta_tensor_names(bool is_grouped) {
  const TensorName first{is_grouped ? "linear_attn.in_proj_qkvz.weight"
                                    : "linear_attn.in_proj_qkv.weight"};
  return {
      {Role::query, {first}},
      {Role::key, {first}},
      {Role::value, {first}},
      {Role::delta_gate, {TensorName{"linear_attn.in_proj_z.weight"}}},
      {Role::delta_beta,
       {TensorName{is_grouped ? "linear_attn.in_proj_ba.weight" : "linear_attn.in_proj_b.weight"}}},
      {Role::delta_decay, {TensorName{"linear_attn.in_proj_a.weight"}}},
      {Role::delta_taps, {TensorName{"linear_attn.conv1d.weight"}}},
      {Role::delta_log_rates, {TensorName{"linear_attn.A_log"}}},
      {Role::delta_decay_bias, {TensorName{"linear_attn.dt_bias"}}},
      {Role::delta_norm, {TensorName{"linear_attn.norm.weight"}}},
      {Role::output, {TensorName{"linear_attn.out_proj.weight"}}}};
}

ModelConfig read_hybrid(const ConfigFile& config, int64_t num_kv_heads, bool is_grouped) {
  if (!config.boolean_or("attn_output_gate", true))
    config.at("attn_output_gate").reject_as_not("true");
  if (const std::string gate = config.string_or("output_gate_type", "silu");
      gate != "silu" && gate != "swish")
    config.at("output_gate_type").reject_as_not("silu or swish");
  ModelConfig model = read_decoder(config, {.head_dim = 256,
                                            .num_kv_heads = num_kv_heads,
                                            .has_other_mixers = true,
                                            .turned_share = 0.25});
  read_mixers(config, Mixer::delta, config.integer_or("full_attention_interval", 4, 1, INT32_MAX),
              model);
  if (model.has_state()) model.delta = read_delta(config, is_grouped);
  model.delta_names = delta_tensor_names(is_grouped);
  model.norms_add_one = true;
  for (LayerSpec& layer : model.layers) layer.attention.qk_norm = layer.attention.is_gated = true;
  return model;
}

ModelConfig with_shared_expert(const ConfigFile& config, bool normalize, ModelConfig model) {
  add_qwen_experts(config, normalize, model);
  for (LayerSpec& layer : model.layers) {
    if (!layer.experts) continue;
    layer.mlp = read_mlp(config, "shared_expert_intermediate_size");
    layer.mlp->is_weighed = true;
  }
  TensorNames& names = model.tensor_names;
  names[Role::gate].push_back({"mlp.shared_expert.gate_proj.weight"});
  names[Role::up].push_back({"mlp.shared_expert.up_proj.weight"});
  names[Role::down].push_back({"mlp.shared_expert.down_proj.weight"});
  names[Role::mlp_router] = {{"mlp.shared_expert_gate.weight"}};
  return model;
}

}  // namespace

ModelConfig read_qwen3_5_text(const ConfigFile& config) {
  ModelConfig model = read_hybrid(config, 4, false);
  for (LayerSpec& layer : model.layers) layer.mlp = read_mlp(config, "intermediate_size");
  return model;
}

ModelConfig read_qwen3_5_moe_text(const ConfigFile& config) {
  return with_shared_expert(config, true, read_hybrid(config, 2, false));
}

ModelConfig read_qwen3_next(const ConfigFile& config) {
  return with_shared_expert(config, config.boolean_or("norm_topk_prob", true),
                            read_hybrid(config, 2, true));
}

}  // namespace sfi
