// In gpt-oss, every other layer has a window and every head a sink. All layers have experts, with
// biases and an activation that is clamped.
#include <nlohmann/json.hpp>

#include "model/families/decoder.h"

namespace sfi {
namespace {

Json with_gpt_oss_defaults(const ConfigFile& config) {
  Json settings{{"attention_bias", true}, {"rms_norm_eps", 1e-5}, {"num_experts_per_tok", 4}};
  settings.update(config.raw());
  settings.erase("hidden_act");
  if (!config.find("rope_parameters") && !config.find("rope_scaling")) {
    settings["rope_scaling"] = {{"rope_type", "yarn"},
                                {"factor", 32},
                                {"truncate", false},
                                {"original_max_position_embeddings", 4096}};
  }
  return settings;
}

}  // namespace

ModelConfig read_gpt_oss(const ConfigFile& given) {
  const std::optional<JsonField> quantization = given.find("quantization_config");
  const bool is_mxfp4 = quantization && quantization->string_or("quant_method", "") == "mxfp4";
  Json settings = with_gpt_oss_defaults(given);
  if (is_mxfp4) settings.erase("quantization_config");
  const ConfigFile config{given.with(settings), given.rope_scaling};
  ModelConfig model = read_decoder(
      config, {.head_dim = 64, .num_kv_heads = 8, .rope_theta = 150000, .has_other_mixers = true});
  read_mixers(config, Mixer::window, 2, model);
  set_window(config.integer_or("sliding_window", 128, 2, INT64_MAX), model);

  ExpertSpec experts = read_experts(config, "intermediate_size", true);
  experts.gating = {static_cast<float>(config.number_or("swiglu_alpha", 1.702, 0, 1e6)),
                    static_cast<float>(config.number_or("swiglu_limit", 7, 0, 1e30)), 1};
  experts.bias = true;
  experts.is_mxfp4 = is_mxfp4;
  for (const char* key : {"hidden_size", "intermediate_size"}) {
    if (is_mxfp4 && config.at(key).integer(1, INT64_MAX) % kFp4Block != 0)
      config.at(key).reject_as_not("a multiple of 32, as MXFP4 needs");
  }
  for (LayerSpec& layer : model.layers) {
    layer.attention.has_sinks = true;
    layer.experts = experts;
  }
  TensorNames& names = model.tensor_names;
  names[Role::sinks] = {{"self_attn.sinks"}};
  names[Role::router] = {{"mlp.router.weight"}};
  names[Role::expert_gate] = {{"mlp.experts.gate_up_proj", 0, 2, true}};
  names[Role::expert_up] = {{"mlp.experts.gate_up_proj", 1, 2, true}};
  names[Role::expert_down] = {{"mlp.experts.down_proj", 0, 1, true}};
  return model;
}

}  // namespace sfi
