#include "model/parameter_counts.h"

#include <algorithm>

#include "model/tensor_table.h"

namespace sfi {

ParameterCounts ParameterCounts::of(const ModelConfig& config) {
  ParameterCounts counts;
  for (const TensorSpec& tensor : list_tensors(config)) {
    counts.total += tensor.size() + (tensor.has_bias ? tensor.rows : 0);
    if (tensor.role == Role::embedding) counts.table = tensor.size();
    if (tensor.layer == kNoLayer || tensor.is_vector()) continue;
    (tensor.is_unchosen ? counts.unchosen : counts.layers) += tensor.size();
    if (tensor.layer + 1 < config.num_layers() || tensor.is_unchosen) continue;
    counts.last_layer += tensor.size();
    if (tensor.role == Role::key || tensor.role == Role::value) counts.key_value += tensor.size();
  }
  return counts;
}

double attention_flops(const ModelConfig& config) {
  return static_cast<double>(4 * config.heads.query_size() * config.num_layers(Mixer::full));
}

int64_t state_bytes(const ModelConfig& config, int64_t length) {
  const HeadShape& heads = config.heads;
  const int64_t token_bytes = heads.kv_row_size() * 2 * heads.num_kv_heads * size_of(DType::bf16);
  return config.num_layers(Mixer::window) * std::min<int64_t>(length, config.window) * token_bytes +
         size_of(DType::f32) * config.num_layers(Mixer::delta) * config.delta.num_value_heads() *
             config.delta.state_size();
}

// Of the last layer, a row that does not sample needs only its keys and values.
double prefill_flops(const ModelConfig& config, int64_t num_tokens) {
  const ParameterCounts counts = ParameterCounts::of(config);
  const auto products = static_cast<double>(counts.layers - counts.last_layer + counts.key_value);
  const auto tokens = static_cast<double>(num_tokens);
  const auto before_last = [&](Mixer mixer) {
    return static_cast<double>(config.count_before(config.num_layers() - 1, mixer));
  };
  const double seen = std::min<double>(tokens, config.window);
  const double num_pairs = before_last(Mixer::full) * tokens * (tokens + 1) / 2 +
                           before_last(Mixer::window) * seen * (tokens - (seen - 1) / 2);
  // A state is multiplied by the key and by the query, and is added to.
  const double of_delta =
      before_last(Mixer::delta) * 3 * config.delta.key_dim * config.delta.output_size();
  return 2 * tokens * (products + of_delta) +
         4 * static_cast<double>(config.heads.query_size()) * num_pairs;
}

}  // namespace sfi
