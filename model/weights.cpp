#include "model/weights.h"

#include <fmt/format.h>

#include "common/error.h"

namespace sfi {
namespace {

HostProjection find_projection(TensorFiles& files, const std::string& name, int64_t outputs,
                               int64_t inputs, bool has_bias) {
  HostProjection found{files.get(name + ".weight", {outputs, inputs})};
  if (has_bias) found.bias = files.get(name + ".bias", {outputs});
  return found;
}

HostMlp find_mlp(TensorFiles& files, const std::string& prefix, int64_t hidden, int64_t inner,
                 bool has_bias) {
  const auto projection = [&](const char* name, int64_t outputs, int64_t inputs) {
    return find_projection(files, prefix + name, outputs, inputs, has_bias);
  };
  return {projection("gate_proj", inner, hidden), projection("up_proj", inner, hidden),
          projection("down_proj", hidden, inner)};
}

// Published checkpoints have three tensors for each expert. transformers can also save the two that
// it computes with, which hold all of a layer's experts.
std::vector<HostMlp> find_experts(const ModelConfig& config, TensorFiles& files,
                                  const std::string& prefix) {
  const int64_t count = config.experts.num_experts;
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.experts.intermediate_size;
  std::vector<HostMlp> experts;
  experts.reserve(count);
  if (files.contains(prefix + "gate_up_proj")) {
    const HostTensor gate_up = files.get(prefix + "gate_up_proj", {count, 2 * inner, hidden});
    const HostTensor down = files.get(prefix + "down_proj", {count, hidden, inner});
    for (int64_t i = 0; i < count; ++i) {
      experts.push_back({{gate_up.slice(2 * i * inner, inner)},
                         {gate_up.slice((2 * i + 1) * inner, inner)},
                         {down.slice(i * hidden, hidden)}});
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      experts.push_back(find_mlp(files, fmt::format("{}{}.", prefix, i), hidden, inner, false));
    }
  }
  for (const HostMlp& expert : experts) {
    for (const HostProjection* projection : {&expert.gate, &expert.up, &expert.down}) {
      if (projection->matrix.type == experts[0].gate.matrix.type) continue;
      refuse(
          "{}: the tensors {}* differ in type, and a layer's experts must all have one: save the "
          "checkpoint again in one type",
          files.folder().string(), prefix);
    }
  }
  return experts;
}

HostLayer find_layer(const ModelConfig& config, TensorFiles& files, int index) {
  const std::string prefix = fmt::format("model.layers.{}.", index);
  const auto norm = [&](const char* name, int64_t size) {
    return files.get(prefix + name + ".weight", {size});
  };
  const auto projection = [&](const char* name, int64_t outputs, int64_t inputs, bool has_bias) {
    return find_projection(files, prefix + name, outputs, inputs, has_bias);
  };
  const int64_t hidden = config.hidden_size;
  const HeadShape& heads = config.heads;
  HostLayer layer{
      .attention_norm = norm("input_layernorm", hidden),
      .query = projection("self_attn.q_proj", heads.query_size(), hidden, config.qkv_bias),
      .key = projection("self_attn.k_proj", heads.key_size(), hidden, config.qkv_bias),
      .value = projection("self_attn.v_proj", heads.key_size(), hidden, config.qkv_bias),
      .output = projection("self_attn.o_proj", hidden, heads.query_size(), config.output_bias),
      .mlp_norm = norm("post_attention_layernorm", hidden),
  };
  if (config.has_experts(index)) {
    layer.router = files.get(prefix + "mlp.gate.weight", {config.experts.num_experts, hidden});
    layer.mlps = find_experts(config, files, prefix + "mlp.experts.");
  } else {
    layer.mlps = {
        find_mlp(files, prefix + "mlp.", hidden, config.intermediate_size, config.mlp_bias)};
  }
  if (config.qk_norm) {
    layer.query_norm = norm("self_attn.q_norm", heads.head_dim);
    layer.key_norm = norm("self_attn.k_norm", heads.head_dim);
  }
  return layer;
}

int64_t bytes_in(const HostTensor& tensor) { return std::ssize(tensor.bytes); }

// With up to `most_experts` of each layer's experts.
int64_t layer_matrix_bytes(const std::vector<HostLayer>& layers, size_t most_experts) {
  int64_t sum = 0;
  for (const HostLayer& layer : layers) {
    for (const HostProjection* projection :
         {&layer.query, &layer.key, &layer.value, &layer.output}) {
      sum += bytes_in(projection->matrix);
    }
    if (layer.router) sum += bytes_in(*layer.router);
    for (const HostMlp& mlp :
         std::span(layer.mlps).first(std::min(most_experts, layer.mlps.size()))) {
      sum += bytes_in(mlp.gate.matrix) + bytes_in(mlp.up.matrix) + bytes_in(mlp.down.matrix);
    }
  }
  return sum;
}

}  // namespace

int64_t HostWeights::bytes_per_step() const {
  return layer_matrix_bytes(layers, experts_per_row) + bytes_in(unembedding.value_or(embedding));
}

int64_t HostWeights::total_bytes() const {
  return layer_matrix_bytes(layers, SIZE_MAX) + bytes_in(embedding) +
         (unembedding ? bytes_in(*unembedding) : 0);
}

HostWeights find_weights(const ModelConfig& config, TensorFiles& files) {
  const std::vector<int64_t> table_shape{config.vocab_size, config.hidden_size};
  HostWeights weights{.experts_per_row = config.experts.routing.num_chosen};
  // A tied pair is stored once, under either name.
  const bool stored_as_output = config.tied_embeddings && files.contains("lm_head.weight") &&
                                !files.contains("model.embed_tokens.weight");
  weights.embedding =
      files.get(stored_as_output ? "lm_head.weight" : "model.embed_tokens.weight", table_shape);
  for (int i = 0; i < config.num_layers; ++i)
    weights.layers.push_back(find_layer(config, files, i));
  weights.final_norm = files.get("model.norm.weight", {config.hidden_size});
  if (!config.tied_embeddings) weights.unembedding = files.get("lm_head.weight", table_shape);
  return weights;
}

}  // namespace sfi
