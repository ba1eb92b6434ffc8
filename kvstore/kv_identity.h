#pragma once

#include "common/sha256.h"
#include "model/weights.h"

namespace sfi {

// A hash of all but the tokens that decides a page's values: the weights' contents, the shape, the
// layers' settings and the KV's type. It reads every weight, on up to `num_threads`
// threads.
Digest kv_identity(const ModelConfig& config, const HostWeights& weights, int num_threads);

}  // namespace sfi
