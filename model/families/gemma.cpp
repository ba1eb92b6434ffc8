// Gemma 3 has five windowed layers for each full one, with rotary settings of their own. It also
// has norms on what a layer's two parts put out, and on its queries and keys.
#include <nlohmann/json.hpp>

#include "model/families/decoder.h"

namespace sfi {
namespace {

// The multimodal checkpoints leave out every size that has its default.
Json with_gemma_defaults(const ConfigFile& config) {
  Json settings{{"hidden_size", 2304},     {"intermediate_size", 9216},
                {"num_hidden_layers", 26}, {"num_attention_heads", 8},
                {"vocab_size", 262208},    {"max_position_embeddings", 131072}};
  settings.update(config.raw());
  settings.erase("hidden_act");
  return settings;
}

void refuse_gemma_keys(const ConfigFile& config) {
  if (config.string_or("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    config.at("hidden_activation").reject_as_not("gelu_pytorch_tanh");
  for (const char* key : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (const auto cap = config.find(key)) cap->reject("is not supported");
  }
  if (config.boolean_or("use_bidirectional_attention", false)) {
    config.at("use_bidirectional_attention")
        .reject_as_not("false, since a token can attend only to earlier ones");
  }
}

// transformers 5 nests the rotary settings by type of layer.
Json rope_of(const ConfigFile& config, const char* type) {
  const std::optional<JsonField> all = config.find("rope_parameters");
  const std::optional<JsonField> own = all ? all->find(type) : std::nullopt;
  return own ? own->raw() : Json();
}

}  // namespace

ModelConfig read_gemma3_text(const ConfigFile& given) {
  refuse_gemma_keys(given);
  Json settings = with_gemma_defaults(given);
  settings["rope_parameters"] = rope_of(given, "full_attention");
  const ConfigFile config{given.with(settings), given.rope_scaling};
  ModelConfig model = read_decoder(config, {.head_dim = 256,
                                            .num_kv_heads = 4,
                                            .rope_theta = 1e6,
                                            .tied_embeddings = true,
                                            .has_other_mixers = true});
  // Its stated length includes its own scaling, so only the user's stretches it.
  const int64_t stated = config.at("max_position_embeddings").integer(2, kMaxPositions);
  model.rotary.max_positions =
      model.max_context() * stated /
      read_rotary(config, {model.heads.head_dim, stated, 1e6}, std::nullopt).max_positions;
  const Json local{{"rope_parameters", rope_of(given, "sliding_attention")}};
  model.window_rotary = read_rotary(given.with(local),
                                    {model.heads.head_dim, model.max_context(),
                                     config.number_or("rope_local_base_freq", 1e4, 2, 1e30)},
                                    std::nullopt);
  read_mixers(config, Mixer::window, config.integer_or("sliding_window_pattern", 6, 1, INT32_MAX),
              model);
  set_window(config.integer_or("sliding_window", 4096, 2, INT64_MAX), model);

  model.norms_add_one = model.rounds_embedding_scale = true;
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden_size));
  const double scalar = config.number_or("query_pre_attn_scalar", 256, 1e-6, 1e9);
  for (LayerSpec& layer : model.layers) {
    layer.attention.scale = static_cast<float>(1 / std::sqrt(scalar));
    layer.attention.qk_norm = layer.norms_outputs = true;
    layer.mlp = read_mlp(config, "intermediate_size");
    layer.mlp->is_gelu = true;
  }
  TensorNames& names = model.tensor_names;
  names[Role::attention_output_norm] = {{"post_attention_layernorm.weight"}};
  names[Role::mlp_norm] = {{"pre_feedforward_layernorm.weight"}};
  names[Role::mlp_output_norm] = {{"post_feedforward_layernorm.weight"}};
  return model;
}

}  // namespace sfi
