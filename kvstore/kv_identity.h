#pragma once

#include "common/sha256.h"
#include "model/weights.h"

namespace sfi {

// A hash of all but the tokens that decides a page's values: the weights' contents, the shape, the
// layers' settings and the KV's type. It reads every weight, on up to `num_threads`
// threads.
Digest kv_identity(const ModelConfig& config, const HostWeights& weights, int num_threads);

// The identity of a member's part of the KV, from the kv_identity of every member's share. All of
// them count, since each layer's KV depends on the whole of the layer before.
Digest member_identity(std::span<const Digest> of_members, int head_part);

}  // namespace sfi
