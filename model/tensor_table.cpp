#include "model/tensor_table.h"

namespace sfi {
namespace {

void add_experts(const ExpertSpec& experts, int layer, int64_t hidden,
                 std::vector<TensorSpec>& table) {
  const int64_t inner = experts.inner_size;
  table.push_back({Role::router, layer, experts.num_experts, hidden, experts.bias});
  for (int expert = 0; expert < experts.num_experts; ++expert) {
    const bool is_unchosen = expert >= experts.routing.num_chosen;
    table.push_back({Role::expert_gate, layer, inner, hidden, experts.bias, expert, is_unchosen});
    table.push_back({Role::expert_up, layer, inner, hidden, experts.bias, expert, is_unchosen});
    table.push_back({Role::expert_down, layer, hidden, inner, experts.bias, expert, is_unchosen});
  }
}

void add_attention(const ModelConfig& config, int layer, std::vector<TensorSpec>& table) {
  const AttentionSpec& attention = config.layers[layer].attention;
  const HeadShape& heads = config.heads;
  const int64_t hidden = config.hidden_size;
  if (attention.has_sinks) table.push_back({Role::sinks, layer, 1, heads.num_heads});
  if (attention.qk_norm) {
    table.push_back({Role::query_norm, layer, 1, heads.head_dim});
    table.push_back({Role::key_norm, layer, 1, heads.head_dim});
  }
  const int64_t query_rows = (attention.is_gated ? 2 : 1) * heads.query_size();
  table.push_back({Role::query, layer, query_rows, hidden, attention.qkv_bias});
  table.push_back({Role::key, layer, heads.key_size(), hidden, attention.qkv_bias});
  table.push_back({Role::value, layer, heads.key_size(), hidden, attention.qkv_bias});
  table.push_back({Role::output, layer, hidden, heads.query_size(), attention.output_bias});
}

void add_delta(const ModelConfig& config, int layer, std::vector<TensorSpec>& table) {
  const DeltaShape& shape = config.delta;
  const int64_t num_convolved = 2 * shape.num_key_heads * shape.key_dim + shape.output_size();
  table.push_back({Role::delta_norm, layer, 1, shape.value_dim});
  table.push_back({Role::delta_taps, layer, 1, num_convolved * shape.num_taps});
  table.push_back({Role::delta_log_rates, layer, 1, shape.num_value_heads()});
  table.push_back({Role::delta_decay_bias, layer, 1, shape.num_value_heads()});
  const std::vector<Role> roles =
      shape.is_grouped ? std::vector{Role::query, Role::delta_beta}
                       : std::vector{Role::query,      Role::key,        Role::value,
                                     Role::delta_gate, Role::delta_beta, Role::delta_decay};
  const std::vector<int64_t> widths = shape.matrix_widths();
  int64_t first_row = 0;
  for (size_t i = 0; i < roles.size(); ++i) {
    table.push_back({roles[i], layer, widths[i] * shape.num_key_heads, config.hidden_size});
    if (shape.is_grouped || roles[i] > Role::value) continue;
    table.back().fused_rows = num_convolved;
    table.back().first_fused_row = first_row;
    first_row += table.back().rows;
  }
  table.push_back({Role::output, layer, config.hidden_size, shape.output_size()});
}

void add_layer(const ModelConfig& config, int layer, std::vector<TensorSpec>& table) {
  const LayerSpec& spec = config.layers[layer];
  const int64_t hidden = config.hidden_size;
  const auto add = [&](Role role, int64_t rows, int64_t columns, bool has_bias = false) {
    table.push_back({role, layer, rows, columns, has_bias});
  };
  add(Role::attention_norm, 1, hidden);
  add(Role::mlp_norm, 1, hidden);
  if (spec.norms_outputs) {
    add(Role::attention_output_norm, 1, hidden);
    add(Role::mlp_output_norm, 1, hidden);
  }
  (spec.mixer == Mixer::delta ? add_delta : add_attention)(config, layer, table);
  if (spec.experts) add_experts(*spec.experts, layer, hidden, table);
  if (spec.mlp) {
    if (spec.mlp->is_weighed) add(Role::mlp_router, 1, hidden);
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
  for (TensorSpec& spec : table) {
    const bool is_of_delta = spec.role >= Role::delta_norm && spec.role <= Role::delta_decay_bias;
    spec.adds_one = config.norms_add_one && spec.is_vector() && !is_of_delta;
  }
  return table;
}

}  // namespace sfi
