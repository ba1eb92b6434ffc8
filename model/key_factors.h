// What int8 KV needs of a model: see docs/int8.md.
#pragma once

#include <vector>

#include "model/weights.h"

namespace sfi {

// [KV head][rotary pair]: the power of two nearest to sqrt(size of keys / size of queries), with
// both sizes estimated from the layer's weights. Dividing keys by it and multiplying queries makes
// the rounding of keys cost the logits least. Stored int8 pages are only valid under these factors.
std::vector<float> key_factors(const HeadShape& heads, const HostWeights& weights, int layer);

}  // namespace sfi
