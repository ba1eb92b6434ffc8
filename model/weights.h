// Which tensors a model has, under their Hugging Face names.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/config.h"
#include "model/safetensors.h"

namespace sfi {

struct HostProjection {
  HostTensor matrix;  // [outputs, inputs]
  std::optional<HostTensor> bias;
};

struct HostMlp {
  HostProjection gate, up, down;
};

struct HostLayer {
  HostTensor attention_norm;
  HostProjection query, key, value, output;
  std::optional<HostTensor> query_norm, key_norm;
  HostTensor mlp_norm;
  // One, unless there is a router. Experts have no biases, and all of a layer's have one type.
  std::vector<HostMlp> mlps;
  std::optional<HostTensor> router;  // [experts, hidden]
};

// Views of tensors that something else owns.
struct HostWeights {
  HostTensor embedding;
  std::vector<HostLayer> layers;
  HostTensor final_norm;
  std::optional<HostTensor> unembedding;  // absent if it is the embedding
  int experts_per_row = 1;

  // The least that a step reads: the matrices that a row is multiplied by, with the unembedding.
  // Norms and biases are too small to count.
  int64_t bytes_per_step() const;
  int64_t total_bytes() const;
};

// Checks every tensor's shape against `config`.
HostWeights find_weights(const ModelConfig& config, TensorFiles& files);

}  // namespace sfi
