#pragma once

#include <cstdint>

#include "model/config.h"

namespace sfi {

// How many weights a model has, from its config alone.
struct ParameterCounts {
  int64_t layers = 0;      // in the matrices that a row is multiplied by, over all layers
  int64_t last_layer = 0;  // of those
  int64_t unchosen = 0;    // in the experts that a row does not choose, over all layers
  int64_t key_value = 0;   // in those that make the last layer's keys and values
  int64_t table = 0;       // in the embedding, or the unembedding
  int64_t total = 0;       // with norms and biases; a tied table counts once

  static ParameterCounts of(const ModelConfig& config);

  // The least that a step that samples reads.
  int64_t per_step() const { return layers + table; }
};

// For one row to attend to one token, in all layers of full attention.
double attention_flops(const ModelConfig& config);
// What a step reads of one sequence's windowed and DeltaNet layers, at that length.
int64_t state_bytes(const ModelConfig& config, int64_t length);
// The least that the prefill of `num_tokens` takes.
double prefill_flops(const ModelConfig& config, int64_t num_tokens);

}  // namespace sfi
