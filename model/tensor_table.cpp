#include "model/tensor_table.h"

namespace sfi {
namespace {

void add_experts(const ExpertSpec& experts, int layer, int64_t hidden,
                 std::vector<TensorSpec>& table) {
  const int64_t inner = experts.inner_size;
  table.push_back({Role::router, layer, experts.num_experts, hidden});
  for (int expert = 0; expert < experts.num_experts; ++expert) {
    const bool is_unchosen = expert >= experts.routing.num_chosen;
    table.push_back({Role::expert_gate, layer, inner, hidden, false, expert, is_unchosen});
    table.push_back({Role::expert_up, layer, inner, hidden, false, expert, is_unchosen});
    table.push_back({Role::expert_down, layer, hidden, inner, false, expert, is_unchosen});
  }
}

void add_layer(const ModelConfig& config, int layer, std::vector<TensorSpec>& table) {
  const LayerSpec& spec = config.layers[layer];
  const AttentionSpec& attention = spec.attention;
  const HeadShape& heads = config.heads;
  const int64_t hidden = config.hidden_size;
  const auto add = [&](Role role, int64_t rows, int64_t columns, bool has_bias = false) {
    table.push_back({role, layer, rows, columns, has_bias});
  };
  add(Role::attention_norm, 1, hidden);
  add(Role::mlp_norm, 1, hidden);
  if (attention.qk_norm) {
    add(Role::query_norm, 1, heads.head_dim);
    add(Role::key_norm, 1, heads.head_dim);
  }
  add(Role::query, heads.query_size(), hidden, attention.qkv_bias);
  add(Role::key, heads.key_size(), hidden, attention.qkv_bias);
  add(Role::value, heads.key_size(), hidden, attention.qkv_bias);
  add(Role::output, hidden, heads.query_size(), attention.output_bias);
  if (spec.experts) add_experts(*spec.experts, layer, hidden, table);
  if (spec.mlp) {
    add(Role::gate, spec.mlp->inner_size, hidden, spec.mlp->bias);
    add(Role::up, spec.mlp->inner_size, hidden, spec.mlp->bias);
    add(Role::down, hidden, spec.mlp->inner_size, spec.mlp->bias);
  }
}

}  // namespace

std::vector<TensorSpec> list_tensors(const ModelConfig& config) {
  std::vector<TensorSpec> table{{Role::embedding, kNoLayer, config.vocab_size, config.hidden_size},
                                {Role::final_norm, kNoLayer, 1, config.hidden_size}};
  if (!config.tied_embeddings)
    table.push_back({Role::unembedding, kNoLayer, config.vocab_size, config.hidden_size});
  for (int layer = 0; layer < config.num_layers(); ++layer) add_layer(config, layer, table);
  return table;
}

}  // namespace sfi
