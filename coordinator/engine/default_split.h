// The size of a group when --tensor-parallel does not name it, for the server and for `sfi plan`.
#pragma once

#include <span>
#include <string>

#include "kernels/gpu_room.h"
#include "model/outline.h"
#include "model/split.h"

namespace sfi {

// What one rank has for its weights and its KV.
struct RankRoom {
  int64_t bytes = 0;
  int num_mapping = 1;  // on a CPU, the ranks that would share one mapping of the whole weights
  int64_t reserve = 0;  // more that a GPU has free, which only --kv-device may take

  static RankRoom of(const GpuMemory& memory) {
    return {memory.spare_bytes(), 1, memory.reserve()};
  }
};

struct SplitChoice {
  Split split;
  bool fits = true;    // whether the weights leave any room for KV
  std::string reason;  // a clause that follows "since"; if nothing fits, it ends with what would
};

// The most that any member holds.
int64_t member_weight_bytes(const ModelOutline& model, const Split& split);
// Of those, what it keeps in host memory of its own. Ranks share the checkpoint's mapping, but each
// copies what it cuts or quantises.
int64_t own_copy_bytes(const ModelOutline& model, const Split& split);

// docs/cluster.md lists the rules. `kv_bytes` is --kv-device, if it was given.
SplitChoice choose_split(const ModelOutline& model, int num_ranks, std::span<const RankRoom> rooms,
                         std::optional<int64_t> kv_bytes);

// Says what would make room for the weights, in words that follow a colon.
std::string describe_what_fits(const ModelOutline& model, int num_ranks,
                               std::span<const RankRoom> rooms);

}  // namespace sfi
