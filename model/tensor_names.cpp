#include "model/tensor_names.h"

namespace sfi {

TensorNames llama_tensor_names() {
  return {{Role::embedding, {TensorName{"model.embed_tokens.weight"}}},
          {Role::final_norm, {TensorName{"model.norm.weight"}}},
          {Role::unembedding, {TensorName{"lm_head.weight"}}},
          {Role::attention_norm, {TensorName{"input_layernorm.weight"}}},
          {Role::mlp_norm, {TensorName{"post_attention_layernorm.weight"}}},
          {Role::query_norm, {TensorName{"self_attn.q_norm.weight"}}},
          {Role::key_norm, {TensorName{"self_attn.k_norm.weight"}}},
          {Role::query, {TensorName{"self_attn.q_proj.weight"}}},
          {Role::key, {TensorName{"self_attn.k_proj.weight"}}},
          {Role::value, {TensorName{"self_attn.v_proj.weight"}}},
          {Role::output, {TensorName{"self_attn.o_proj.weight"}}},
          {Role::gate, {TensorName{"mlp.gate_proj.weight"}}},
          {Role::up, {TensorName{"mlp.up_proj.weight"}}},
          {Role::down, {TensorName{"mlp.down_proj.weight"}}}};
}

}  // namespace sfi
