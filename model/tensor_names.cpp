#include "model/tensor_names.h"

namespace sfi {

TensorNames llama_tensor_names() {
  TensorNames names;
  for (const auto& [role, pattern] :
       {std::pair<Role, std::string_view>{Role::embedding, "model.embed_tokens.weight"},
        {Role::final_norm, "model.norm.weight"},
        {Role::unembedding, "lm_head.weight"},
        {Role::attention_norm, "input_layernorm.weight"},
        {Role::mlp_norm, "post_attention_layernorm.weight"},
        {Role::query_norm, "self_attn.q_norm.weight"},
        {Role::key_norm, "self_attn.k_norm.weight"},
        {Role::query, "self_attn.q_proj.weight"},
        {Role::key, "self_attn.k_proj.weight"},
        {Role::value, "self_attn.v_proj.weight"},
        {Role::output, "self_attn.o_proj.weight"},
        {Role::gate, "mlp.gate_proj.weight"},
        {Role::up, "mlp.up_proj.weight"},
        {Role::down, "mlp.down_proj.weight"}}) {
    names[role].push_back({pattern});
  }
  return names;
}

}  // namespace sfi
