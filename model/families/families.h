// From config.json to a list of layers, through the family that its `model_type` names.
#pragma once

#include <optional>
#include <string>

#include "common/json.h"
#include "model/config.h"

namespace sfi {

// Refuses, by name, what the engine cannot run. `rope_scaling` is JSON text that extends the
// config's rotary scaling.
ModelConfig read_model_config(const JsonField& config,
                              const std::optional<std::string>& rope_scaling = std::nullopt);

}  // namespace sfi
