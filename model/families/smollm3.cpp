// SmolLM3 is Llama with some layers that do not rotate their queries and keys.
#include "model/families/decoder.h"

namespace sfi {

ModelConfig read_smollm3(const ConfigFile& config) {
  ModelConfig model = read_decoder(
      config,
      {.num_kv_heads = 4, .rope_theta = 2e6, .tied_embeddings = true, .has_window_switch = true});
  // Despite its name, this list has a 1 for each layer that rotates.
  const std::optional<JsonField> listed = config.find("no_rope_layers");
  const std::vector<int32_t> rotates = listed ? listed->integers(0, 1) : std::vector<int32_t>();
  if (listed && rotates.size() < model.layers.size())
    listed->reject("must have an entry for each layer");
  const int64_t interval = config.integer_or("no_rope_layer_interval", 4, 1, INT32_MAX);
  // Unless the layers' types are listed, those that do not rotate have the window.
  const bool has_window = config.boolean_or("use_sliding_window", false) &&
                          config.find("sliding_window") && !config.find("layer_types");
  for (int index = 0; index < model.num_layers(); ++index) {
    LayerSpec& layer = model.layers[index];
    layer.attention.rotates = listed ? rotates[index] == 1 : (index + 1) % interval != 0;
    if (has_window && !layer.attention.rotates) refuse_sliding_window(config);
    layer.mlp = read_mlp(config, "intermediate_size", config.boolean_or("mlp_bias", false));
  }
  return model;
}

}  // namespace sfi
