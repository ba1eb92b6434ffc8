// Rotary position embeddings: from a config's settings to frequencies.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/json.h"

namespace sfi {

// Positions are 32-bit integers in the kernels' tables.
inline constexpr int64_t kMaxPositions = int64_t{1} << 30;

struct Rotary {
  std::vector<double> frequencies;  // radians per position, for each pair of channels that turns
  bool is_scaled = false;
  double magnitude = 1;       // multiplies the cosine and the sine
  int64_t max_positions = 0;  // the context that these settings allow
};

// What the rest of the config, and its family, say.
struct RotaryBasis {
  int head_dim = 0;
  int64_t trained_positions = 0;
  double default_theta = 0;
  // The default `partial_rotary_factor`, in a family that may turn only the start of each head.
  std::optional<double> turned_share;
};

// Reads either spelling of the settings in `config`: `rope_theta` with `rope_scaling`, or
// `rope_parameters`. `scaling` is the user's. It extends the config's own scaling, and is refused
// if it would drop or weaken that, unless it asks for the default scheme by name.
Rotary read_rotary(const JsonField& config, const RotaryBasis& basis,
                   const std::optional<JsonField>& scaling);

}  // namespace sfi
