// Mistral is Llama with an optional window. Ministral 3 also scales its queries by their position.
#include <nlohmann/json.hpp>

#include "model/families/decoder.h"

namespace sfi {
namespace {

// The window covers every layer, unless the config lists their types.
ModelConfig read_windowed(const ConfigFile& config, const FamilyDefaults& defaults,
                          int64_t absent_window) {
  ModelConfig model = read_decoder(config, defaults);
  for (LayerSpec& layer : model.layers) {
    layer.attention.qkv_bias = layer.attention.output_bias = false;
    layer.mlp = read_mlp(config, "intermediate_size");
  }
  read_mixers(config, Mixer::window, 0, model);
  const bool is_named = config.raw().contains("sliding_window");  // a null means no window
  set_window(
      config.integer_or("sliding_window", is_named ? INT64_MAX : absent_window, 2, INT64_MAX),
      model);
  return model;
}

}  // namespace

ModelConfig read_mistral(const ConfigFile& config) {
  return read_windowed(config, {.num_kv_heads = 8, .has_other_mixers = true}, 4096);
}

ModelConfig read_ministral3(const ConfigFile& config) {
  ModelConfig model = read_windowed(
      config, {.head_dim = 128, .num_kv_heads = 8, .has_other_mixers = true}, INT64_MAX);
  const JsonField rope = config.at("rope_parameters");
  model.query_growth = {
      static_cast<float>(rope.at("llama_4_scaling_beta").number(0, 100)),
      static_cast<int32_t>(rope.at("original_max_position_embeddings").integer(1, kMaxPositions))};
  return model;
}

}  // namespace sfi
