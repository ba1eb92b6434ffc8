// config.json and generation_config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"
#include "model/rotary.h"
#include "model/token.h"

namespace sfi {

enum class KvType : uint8_t { bf16, int8 };

constexpr const char* name_of(KvType type) { return type == KvType::bf16 ? "bf16" : "int8"; }

struct HeadShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  KvType kv_type = KvType::bf16;

  // Query heads that share a KV head.
  constexpr int group_size() const { return num_heads / num_kv_heads; }
  constexpr int64_t query_size() const { return int64_t{num_heads} * head_dim; }
  constexpr int64_t key_size() const { return int64_t{num_kv_heads} * head_dim; }
  // Of one stored key or value, in 16-bit words. For int8, see kernels/int8_rows.h.
  constexpr int64_t kv_row_size() const {
    return kv_type == KvType::bf16 ? head_dim : head_dim / 2 + 2;
  }
};

// The smallest block of channels that int8 KV's Hadamard transform mixes.
inline constexpr int kInt8HeadMultiple = 16;

// Throws InputError if the heads cannot be stored in `type`.
void check_kv_type(const HeadShape& heads, KvType type);
// After that check.
HeadShape with_kv_type(HeadShape heads, KvType type);

// A row goes to the experts with the highest router logits, weighted by a softmax of those.
struct Routing {
  int num_chosen = 1;
  bool normalize = false;  // the softmax is over the chosen experts alone, and not over all
};

struct ExpertConfig {
  int num_experts = 0;  // in a layer that has any
  int64_t intermediate_size = 0;
  Routing routing;
  std::vector<bool> in_layer;  // empty for a model without experts
};

struct ModelConfig {
  std::string model_type;  // llama, qwen2, qwen3 or qwen3_moe
  int num_layers = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t vocab_size = 0;  // output rows, which may outnumber the tokenizer's entries
  HeadShape heads;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  Rotary rotary;
  ExpertConfig experts;

  std::string max_context_reason;  // set if the context is less than the config claims
  std::vector<Token> end_tokens;

  int64_t max_context() const { return rotary.max_positions; }
  bool has_experts() const { return !experts.in_layer.empty(); }
  bool has_experts(int layer) const { return has_experts() && experts.in_layer[layer]; }
};

// The sampling that the checkpoint's authors suggest, else OpenAI's defaults.
struct GenerationConfig {
  std::vector<Token> end_tokens;
  double temperature = 1;
  double top_p = 1;
  int64_t top_k = 0;
  double min_p = 0;
  double repetition_penalty = 1;
};

// Refuses, by name, what the engine cannot run. `rope_scaling` is JSON text that replaces the
// config's rotary scaling.
ModelConfig read_model_config(const JsonField& config,
                              const std::optional<std::string>& rope_scaling = std::nullopt);

GenerationConfig read_generation_config(const JsonField& config);

}  // namespace sfi
