#pragma once

#include <fmt/format.h>

#include "model/config.h"

namespace sfi {

// Says what the CUDA kernels cannot run of a model. Empty if they run all of it.
inline std::optional<std::string> find_gpu_obstacle(const ModelConfig& config) {
  const int head_dim = config.heads.head_dim;
  if (head_dim != 64 && head_dim != 128 && head_dim != 256)
    return fmt::format("the model has a head size of {}, and the CUDA kernels take 64, 128 or 256",
                       head_dim);
  const int64_t num_turned = 2 * std::ssize(config.rotary.frequencies);
  if (num_turned != head_dim && num_turned != 64)
    return fmt::format(
        "the model rotates {} channels of a head, and the CUDA kernels take 64 or all", num_turned);
  const DeltaShape& delta = config.delta;
  if (delta.num_key_heads > 0 && ((delta.key_dim != 64 && delta.key_dim != 128) ||
                                  delta.value_dim % 8 != 0 || delta.value_dim > 128)) {
    return fmt::format(
        "the model's DeltaNet heads are {} by {}, and the CUDA kernels take 64 or 128 by a "
        "multiple "
        "of 8 up to 128",
        delta.key_dim, delta.value_dim);
  }
  return std::nullopt;
}

}  // namespace sfi
