// What a model computes, as a list of layers. model/families/ makes it from config.json.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/numbers.h"
#include "model/rotary.h"
#include "model/tensor_names.h"
#include "text/token.h"

namespace sfi {

enum class KvType : uint8_t { bf16, int8 };

constexpr const char* name_of(KvType type) { return type == KvType::bf16 ? "bf16" : "int8"; }

struct HeadShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  KvType kv_type = KvType::bf16;

  bool operator==(const HeadShape& other) const = default;

  // Query heads that share a KV head.
  constexpr int group_size() const { return num_heads / num_kv_heads; }
  constexpr int64_t query_size() const { return int64_t{num_heads} * head_dim; }
  constexpr int64_t key_size() const { return int64_t{num_kv_heads} * head_dim; }
  // The factor by which most models scale attention's logits.
  float usual_scale() const { return 1 / std::sqrt(static_cast<float>(head_dim)); }
  // The size of one stored key or value, in 16-bit words. For int8, see kernels/int8_rows.h.
  constexpr int64_t kv_row_size() const {
    return kv_type == KvType::bf16 ? head_dim : head_dim / 2 + 2;
  }
};

// The smallest block of channels that int8 KV's Hadamard transform mixes.
inline constexpr int kInt8HeadMultiple = 16;

// Throws InputError if the heads cannot be stored in `type`.
void check_kv_type(const HeadShape& heads, KvType type);
// Returns `heads` with its KV type set, after check_kv_type.
HeadShape with_kv_type(HeadShape heads, KvType type);

// A row goes to the experts with the highest router logits, weighted by a softmax of those.
struct Routing {
  int num_chosen = 1;
  bool normalize = false;  // the softmax is over the chosen experts alone, and not over all
};

struct AttentionSpec {
  float scale = 0;  // multiplies the product of a query and a key
  bool rotates = true;
  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
};

// A gated MLP with SiLU.
struct MlpSpec {
  int64_t inner_size = 0;
  bool bias = false;
};

// A mixture of experts. Each expert is a gated MLP with SiLU and no biases.
struct ExpertSpec {
  int num_experts = 0;
  int64_t inner_size = 0;
  Routing routing;
};

// Attention and then a feed-forward part, each after an RMSNorm and each added to the row.
struct LayerSpec {
  AttentionSpec attention;
  // A layer has one of these or both. Both read the same input, and their outputs are added.
  std::optional<MlpSpec> mlp;
  std::optional<ExpertSpec> experts;
  float residual_scale = 1;  // multiplies what attention and the feed-forward part add
};

// The elements that share a scale in an FP8 checkpoint. With zeros, a whole row or matrix does.
struct Fp8Blocks {
  int64_t rows = 0, columns = 0;

  int scale_shift() const {
    return columns == 0 ? kScalePerRow : std::countr_zero(static_cast<uint64_t>(columns));
  }
};

struct ModelConfig {
  std::string model_type;
  int64_t hidden_size = 0;
  int64_t vocab_size = 0;  // output rows, which may outnumber the tokenizer's entries
  Token first_token = 0;   // of those rows, in a member's share of a split model
  HeadShape heads;         // of every layer, since a page holds all layers
  std::vector<LayerSpec> layers;
  float norm_epsilon = 0;
  float embedding_scale = 1;
  float logit_scale = 1;
  bool tied_embeddings = false;
  Rotary rotary;
  std::optional<Fp8Blocks> fp8;  // if config.json says that the weights are in FP8
  TensorNames tensor_names = llama_tensor_names();

  std::string max_context_reason;  // set if the context is less than the config claims
  std::vector<Token> end_tokens;

  int num_layers() const { return static_cast<int>(layers.size()); }
  int64_t max_context() const { return rotary.max_positions; }
  // The layers that have experts all have the same ExpertSpec. Null if none has.
  const ExpertSpec* experts() const;
};

}  // namespace sfi
