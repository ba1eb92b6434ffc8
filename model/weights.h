// A model's tensors in host memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "model/fp8_weights.h"
#include "model/tensor_table.h"

namespace sfi {

// Which rows of a stored tensor are a matrix's: see TensorName::is_interleaved.
struct Interleaving {
  int64_t first = 0, step = 1;

  int64_t stored(int64_t row) const { return first + row * step; }
};

struct HostWeight {
  TensorSpec spec;
  HostTensor values;
  std::optional<HostTensor> bias;
  // A matrix with either of these is as the checkpoint stores it, and must be copied to be run.
  std::optional<StoredScales> scales;
  std::optional<Interleaving> interleaving;
};

// Views of tensors that something else owns. All of a layer's experts have one type.
struct HostWeights {
  std::vector<HostWeight> tensors;  // in the order of list_tensors

  std::span<const HostWeight> of_layer(int layer) const;
  // Null if the model has none. For an expert's role, it gives the first expert's.
  const HostWeight* find(Role role, int layer = kNoLayer) const;
  // Like `find`, for a tensor that must exist.
  const HostWeight& at(Role role, int layer = kNoLayer) const;

  // The fewest bytes of weights that a step reads: the matrices that one row is multiplied by,
  // including the unembedding. Norms and biases are too small to count.
  int64_t bytes_per_step() const;
  int64_t unchosen_bytes() const;  // of the experts that one row does not choose
  int64_t total_bytes() const;
};

// Checks every tensor's shape against `config`. As in transformers, a stored unembedding that
// differs from the embedding is used even if the config ties them: `config` is then untied.
HostWeights find_weights(ModelConfig& config, TensorFiles& files);

}  // namespace sfi
