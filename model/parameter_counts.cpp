#include "model/parameter_counts.h"

namespace sfi {

ParameterCounts ParameterCounts::of(const ModelConfig& config) {
  const HeadShape& heads = config.heads;
  const ExpertConfig& experts = config.experts;
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.intermediate_size;
  ParameterCounts counts{.key_value = 2 * hidden * heads.key_size(),
                         .table = hidden * config.vocab_size};

  const int64_t attention = 2 * hidden * heads.query_size() + counts.key_value;
  const int64_t expert = 3 * hidden * experts.intermediate_size;
  const int64_t routed = hidden * experts.num_experts + experts.routing.num_chosen * expert;
  for (int layer = 0; layer < config.num_layers; ++layer) {
    counts.last_layer = attention + (config.has_experts(layer) ? routed : 3 * hidden * inner);
    counts.layers += counts.last_layer;
    if (config.has_experts(layer)) {
      counts.unchosen += (experts.num_experts - experts.routing.num_chosen) * expert;
    }
  }

  int64_t vectors = 2 * hidden;  // of one layer: its norms, then its biases
  if (config.qk_norm) vectors += 2 * heads.head_dim;
  if (config.qkv_bias) vectors += heads.query_size() + 2 * heads.key_size();
  if (config.output_bias) vectors += hidden;
  if (config.mlp_bias) vectors += 2 * inner + hidden;
  counts.total = counts.layers + counts.unchosen + config.num_layers * vectors + hidden +
                 (config.tied_embeddings ? 1 : 2) * counts.table;
  return counts;
}

double attention_flops(const ModelConfig& config) {
  return static_cast<double>(4 * config.heads.query_size() * config.num_layers);
}

// Of the last layer, a row that does not sample needs only its keys and values.
double prefill_flops(const ModelConfig& config, int64_t num_tokens) {
  const ParameterCounts counts = ParameterCounts::of(config);
  const auto products = static_cast<double>(counts.layers - counts.last_layer + counts.key_value);
  const double pair_flops = attention_flops(config) / config.num_layers * (config.num_layers - 1);
  const auto tokens = static_cast<double>(num_tokens);
  return tokens * (2 * products + pair_flops * (tokens + 1) / 2);
}

}  // namespace sfi
