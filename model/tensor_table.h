// The one list of a model's tensors. Loading, counting, quantising and hashing all walk it.
#pragma once

#include <cstdint>
#include <vector>

#include "model/config.h"

namespace sfi {

inline constexpr int kNoLayer = -1;

struct TensorSpec {
  Role role = Role::embedding;
  int layer = kNoLayer;
  int64_t rows = 0;  // a matrix is [outputs, inputs], and a norm has one row
  int64_t columns = 0;
  bool has_bias = false;  // then a second tensor of [rows] goes with it
  std::optional<int> expert;
  // Set on all of a layer's experts but as many as a row chooses, for counting what a step reads.
  bool is_unchosen = false;

  int64_t size() const { return rows * columns; }
  bool is_norm() const {
    return role == Role::final_norm || (role >= Role::attention_norm && role <= Role::key_norm);
  }
  // One of a layer's matrices, other than its router.
  bool is_projection() const { return layer != kNoLayer && !is_norm() && role != Role::router; }
  bool makes_kv() const { return role != Role::final_norm && role != Role::unembedding; }
};

// Those of no layer come first, then each layer's. Stored pages are named by a hash of the tensors
// in this order, so it must not change for a family that has been released.
std::vector<TensorSpec> list_tensors(const ModelConfig& config);

}  // namespace sfi
