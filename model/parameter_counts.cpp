#include "model/parameter_counts.h"

#include "model/tensor_table.h"

namespace sfi {

ParameterCounts ParameterCounts::of(const ModelConfig& config) {
  ParameterCounts counts;
  for (const TensorSpec& tensor : list_tensors(config)) {
    counts.total += tensor.size() + (tensor.has_bias ? tensor.rows : 0);
    if (tensor.role == Role::embedding) counts.table = tensor.size();
    if (tensor.layer == kNoLayer || tensor.is_norm()) continue;
    (tensor.is_unchosen ? counts.unchosen : counts.layers) += tensor.size();
    if (tensor.layer + 1 < config.num_layers() || tensor.is_unchosen) continue;
    counts.last_layer += tensor.size();
    if (tensor.role == Role::key || tensor.role == Role::value) counts.key_value += tensor.size();
  }
  return counts;
}

double attention_flops(const ModelConfig& config) {
  return static_cast<double>(4 * config.heads.query_size() * config.num_layers());
}

// Of the last layer, a row that does not sample needs only its keys and values.
double prefill_flops(const ModelConfig& config, int64_t num_tokens) {
  const ParameterCounts counts = ParameterCounts::of(config);
  const auto products = static_cast<double>(counts.layers - counts.last_layer + counts.key_value);
  const double pair_flops =
      attention_flops(config) / config.num_layers() * (config.num_layers() - 1);
  const auto tokens = static_cast<double>(num_tokens);
  return tokens * (2 * products + pair_flops * (tokens + 1) / 2);
}

}  // namespace sfi
