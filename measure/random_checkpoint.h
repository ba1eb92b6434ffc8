#pragma once

#include <vector>

#include "model/checkpoint.h"

namespace sfi {

// Random bf16, FP8 or MXFP4 weights in a model's shape, so that it can be timed without its files.
class RandomCheckpoint {
 public:
  // With `shares_memory`, tensors overlap in host memory. That suits a device that copies them, and
  // would let a CPU read them from its caches.
  RandomCheckpoint(const ModelConfig& config, bool shares_memory);

  // The result must not outlive this.
  std::unique_ptr<Checkpoint> open() const;

 private:
  bool is_quantized(const TensorSpec& spec) const;
  HostWeight quantized(const TensorSpec& spec) const;

  ModelConfig config_;
  std::vector<Bf16> unit_values_;   // for the embedding and the norms
  std::vector<Bf16> small_values_;  // for matrices, so that their products stay near 1
  // Quantised matrices are copied before they run, so all can share these.
  std::vector<std::byte> codes_, exponents_;
  float fp8_scale_ = 1;
  HostWeights weights_;
};

}  // namespace sfi
