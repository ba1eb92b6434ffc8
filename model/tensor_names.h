// What each of a model's tensors is for, and what checkpoints call it.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace sfi {

enum class Role : uint8_t {
  embedding,
  final_norm,
  unembedding,
  // The rest belong to a layer.
  attention_norm,
  mlp_norm,
  attention_output_norm,
  mlp_output_norm,
  delta_norm,
  delta_taps,
  delta_log_rates,
  delta_decay_bias,
  sinks,
  query_norm,
  key_norm,
  query,  // in a grouped DeltaNet layer, with the keys, values and gates
  key,
  value,
  delta_gate,
  delta_beta,  // in a grouped one, with the decays
  delta_decay,
  output,
  router,
  mlp_router,  // see MlpSpec::is_weighed
  expert_gate,
  expert_up,
  expert_down,
  gate,
  up,
  down,
};

struct TensorName {
  // A layer's names follow "model.layers.N.". In an expert's, "{}" stands for its number; without
  // that, the stored tensor holds all of the layer's experts along a first dimension.
  std::string_view pattern;
  // A fused tensor holds the rows of `num_parts` matrices, one matrix after another.
  int part = 0;
  int num_parts = 1;
  // gpt-oss's experts. The parts' rows alternate, and a matrix is stored as [inputs, outputs]
  // unless it is in MXFP4.
  bool is_interleaved = false;
};

// The first of a role's names that the checkpoint holds is used.
using TensorNames = std::map<Role, std::vector<TensorName>>;

// Most families use these. A family with experts must add their names.
TensorNames llama_tensor_names();

}  // namespace sfi
