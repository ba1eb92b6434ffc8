#include "model/families/decoder.h"

namespace sfi {

ModelConfig read_llama(const ConfigFile& config) {
  ModelConfig model = read_decoder(config);
  const MlpSpec mlp = read_mlp(config, "intermediate_size", config.boolean_or("mlp_bias", false));
  for (LayerSpec& layer : model.layers) layer.mlp = mlp;
  return model;
}

}  // namespace sfi
