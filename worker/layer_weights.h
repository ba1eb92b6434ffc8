#pragma once

#include <optional>
#include <vector>

#include "kernels/device.h"
#include "model/weights.h"

namespace sfi {

// One layer's weights on the device.
struct LayerWeights {
  struct Mlp {
    std::vector<Projection> gate_up;
    Projection down;
    std::optional<Projection> router;
  };

  static LayerWeights load(Device& device, const ModelConfig& config, const HostWeights& weights,
                           int layer);

  Norm attention_norm, mlp_norm;
  std::optional<Norm> attention_output_norm, mlp_output_norm;
  // The matrices that make the mixer's inputs, in stacks that one product can take.
  std::vector<std::vector<Projection>> inputs;
  std::optional<Norm> query_norm, key_norm;
  std::optional<Weight> sinks;
  std::optional<DeltaWeights> delta;
  Projection output;
  std::optional<Mlp> mlp;
  std::optional<Experts> experts;
};

}  // namespace sfi
