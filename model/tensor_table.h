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
  int64_t rows = 0;  // a matrix is [outputs, inputs], and a vector has one row
  int64_t columns = 0;
  bool has_bias = false;  // then a second tensor of [rows] goes with it
  std::optional<int> expert;
  // Set on all of a layer's experts but as many as a row chooses, for counting what a step reads.
  bool is_unchosen = false;
  bool adds_one = false;  // a norm whose stored weights are one too small
  // If it is stored with matrices of other heights: their rows in all, and its first among them.
  int64_t fused_rows = 0, first_fused_row = 0;

  int64_t size() const { return rows * columns; }
  // A norm's weights, or others that no row is multiplied by as a matrix.
  bool is_vector() const {
    return role == Role::final_norm || (role >= Role::attention_norm && role <= Role::key_norm);
  }
  bool is_router() const { return role == Role::router || role == Role::mlp_router; }
  // One of a layer's matrices, other than its routers.
  bool is_projection() const { return layer != kNoLayer && !is_vector() && !is_router(); }
  bool makes_kv() const { return role != Role::final_norm && role != Role::unembedding; }
};

// Those of no layer come first, then each layer's. Stored pages are named by a hash of the tensors
// in this order, so it must not change for a family that has been released.
std::vector<TensorSpec> list_tensors(const ModelConfig& config);

}  // namespace sfi
