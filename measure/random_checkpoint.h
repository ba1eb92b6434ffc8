#pragma once

#include <vector>

#include "model/checkpoint.h"

namespace sfi {

// Random bf16 or FP8 weights in a model's shape, so that it can be timed without its files.
class RandomCheckpoint {
 public:
  // With `shares_memory`, tensors overlap in host memory. That suits a device that copies them, and
  // would let a CPU read them from its caches.
  RandomCheckpoint(const ModelConfig& config, bool shares_memory);

  // The result must not outlive this.
  std::unique_ptr<Checkpoint> open() const;

 private:
  void store_in_fp8(HostWeight& weight);

  ModelConfig config_;
  std::vector<Bf16> unit_values_;   // for the embedding and the norms
  std::vector<Bf16> small_values_;  // for matrices, so that their products stay near 1
  std::vector<Fp8> fp8_values_;
  float fp8_scale_ = 1;
  HostWeights weights_;
};

}  // namespace sfi
