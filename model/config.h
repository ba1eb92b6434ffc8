// What a model computes, as a list of layers. model/families/ makes it from config.json.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/numbers.h"
#include "common/range.h"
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
  bool is_gated = false;   // each query head is followed by a gate, whose sigmoid scales its output
  bool has_sinks = false;  // each head has a logit that joins its softmax and has no value
};

// Queries are multiplied by 1 + rate * ln(1 + position / period), with a whole quotient.
struct QueryGrowth {
  float rate = 0;
  int32_t period = 1;
};

// How a layer brings earlier tokens into a row. Only `full` attention has pages and a support. The
// others keep a state, whose size does not depend on the context.
enum class Mixer : uint8_t { full, window, delta };

// The heads of a Gated DeltaNet layer: see kernels/state_ops.h.
struct DeltaShape {
  int32_t num_key_heads = 0;
  int32_t values_per_key = 1;  // neighbouring value heads that share a key head
  int32_t key_dim = 0, value_dim = 0;
  int32_t num_taps = 1;  // of the convolution
  // Whether two matrices make the layer's inputs, each one key head after another. Otherwise the
  // queries, keys, values, gates, betas and decays have one each.
  bool is_grouped = false;
  int32_t first_key_head = 0;  // of the whole layer's, if this is a part of it

  constexpr int32_t num_value_heads() const { return num_key_heads * values_per_key; }
  constexpr int32_t output_size() const { return num_value_heads() * value_dim; }
  constexpr int32_t input_size() const {
    return 2 * (num_key_heads * key_dim + output_size() + num_value_heads());
  }
  // These two are of one value head: what it convolves, and the floats that it remembers.
  constexpr int32_t num_channels() const { return 2 * key_dim + value_dim; }
  constexpr int32_t state_size() const {
    return key_dim * value_dim + (num_taps - 1) * num_channels();
  }
  // The inputs that each of the matrices makes for one key head.
  std::vector<int64_t> matrix_widths() const;
  DeltaShape part(const Range& key_heads) const;
};

// A gated MLP.
struct MlpSpec {
  int64_t inner_size = 0;
  bool bias = false;
  bool is_gelu = false;     // in its tanh form, and in place of SiLU
  bool is_weighed = false;  // beside experts: the sigmoid of one more output multiplies it
};

// An expert's activation is g * sigmoid(gain * g) * (u + up_offset), where the gate g is at most
// `limit`, and so is the size of u. The defaults give SiLU(g) * u.
struct Gating {
  float gain = 1;
  float limit = INFINITY;
  float up_offset = 0;

  bool operator==(const Gating& other) const = default;

  // Both keep a NaN.
  constexpr float gate(float g) const { return g > limit ? limit : g; }
  constexpr float up(float u) const { return up_offset - gate(-gate(u)); }
};

// A mixture of experts. Each expert is a gated MLP.
struct ExpertSpec {
  int num_experts = 0;
  int64_t inner_size = 0;
  Routing routing;
  Gating gating;
  bool bias = false;      // in the router and in every expert
  bool is_mxfp4 = false;  // by the tensors where they are at hand, and else by config.json
};

// A mixer and then a feed-forward part, each after an RMSNorm and each added to the row.
struct LayerSpec {
  Mixer mixer = Mixer::full;
  AttentionSpec attention;  // unless the mixer is `delta`
  // A layer has one of these or both. Both read the same input, and their outputs are added.
  std::optional<MlpSpec> mlp;
  std::optional<ExpertSpec> experts;
  float residual_scale = 1;    // multiplies what attention and the feed-forward part add
  bool norms_outputs = false;  // of both parts, before they are added; not with experts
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
  HeadShape heads;         // of every layer with attention, since a page holds all layers
  // A model has windowed layers or DeltaNet layers, and not both.
  int32_t window = 0;  // the tokens that a windowed layer sees, the row's own included
  DeltaShape delta;
  std::vector<LayerSpec> layers;
  float norm_epsilon = 0;
  bool norms_add_one = false;  // to their stored weights; DeltaNet's own norm never does
  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to bf16, if the embedding is stored in that
  float logit_scale = 1;
  bool tied_embeddings = false;
  Rotary rotary;
  std::optional<Rotary> window_rotary;  // if windowed layers have their own
  QueryGrowth query_growth;
  std::optional<Fp8Blocks> fp8;  // if config.json says that the weights are in FP8
  TensorNames tensor_names = llama_tensor_names();
  TensorNames delta_names;  // these win in a DeltaNet layer

  std::string max_context_reason;  // set if the context is less than the config claims
  std::vector<Token> end_tokens;

  int num_layers() const { return static_cast<int>(layers.size()); }
  int num_layers(Mixer mixer) const { return count_before(num_layers(), mixer); }
  int count_before(int layer, Mixer mixer) const;
  // Among the layers with the same mixer. Pages and states are laid out by this.
  int place_of(int layer) const { return count_before(layer, layers[layer].mixer); }
  bool has_state() const { return num_layers(Mixer::full) < num_layers(); }
  // The outputs of the matrices that a layer's mixer reads.
  int64_t projected_size(int layer) const;
  int64_t max_context() const { return rotary.max_positions; }
  // The layers that have experts all have the same ExpertSpec. Null if none has.
  const ExpertSpec* experts() const;
};

}  // namespace sfi
