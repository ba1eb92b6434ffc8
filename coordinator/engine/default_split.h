// The size of a group when --tensor-parallel does not name it, for the server and for `sfi plan`.
#pragma once

#include <span>
#include <string>

#include "model/outline.h"
#include "model/split.h"

namespace sfi {

// What one rank has for its weights and its KV.
struct RankRoom {
  int64_t bytes = 0;
  int num_mapping = 1;  // on a CPU, the ranks that would share one mapping of the whole weights
};

struct SplitChoice {
  Split split;
  bool fits = true;    // whether the weights leave any room for KV
  std::string reason;  // a clause that follows "since"; if nothing fits, it ends with what would
};

// The most that any member holds.
int64_t member_weight_bytes(const ModelOutline& model, const Split& split);

// The weights stay whole if they leave room for 32,768 tokens of KV on all ranks together.
// Otherwise this takes the smallest group that leaves a quarter of each rank for KV, or failing
// that, any room. `kv_bytes` is --kv-device, which replaces both amounts if it was given.
SplitChoice choose_split(const ModelOutline& model, int num_ranks, std::span<const RankRoom> rooms,
                         std::optional<int64_t> kv_bytes);

// Says what would make room for the weights, in words that follow a colon.
std::string describe_what_fits(const ModelOutline& model, int num_ranks,
                               std::span<const RankRoom> rooms);

}  // namespace sfi
