// How a run holds the weights and the KV. One process may try several ways in turn.
#pragma once

#include <functional>

#include "coordinator/engine/engine.h"
#include "kvstore/default_sizes.h"
#include "model/int8_weights.h"

namespace sfi {

struct Storage {
  WeightType weights = WeightType::stored;
  KvType kv = KvType::bf16;
  KvSizes sizes;

  bool is_rounded() const { return weights == WeightType::int8 || kv == KvType::int8; }
  bool operator==(const Storage& other) const = default;
};

// A checkpoint, as some Storage holds it.
struct HeldModel {
  ModelConfig config;  // this and the weights are the rank's share
  const HostWeights& weights;
  ModelConfig whole = config;
  Split split;
};

// Starts the ranks' workers, and stops them when `client` returns. Throws what that throws.
using RunEngine = std::function<void(const Storage&,
                                     const std::function<void(Engine&, const HeldModel&)>& client)>;

}  // namespace sfi
