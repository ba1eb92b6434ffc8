#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/numbers.h"
#include "model/parameter_counts.h"

namespace sfi {

// What config.json says of a model whose weights are not at hand.
struct ModelOutline {
  ModelConfig config;
  DType weight_type = DType::bf16;

  // `rope_scaling` is JSON text that extends the config's rotary scaling.
  static ModelOutline load(const std::filesystem::path& config_file,
                           const std::optional<std::string>& rope_scaling, KvType kv_type);

  ParameterCounts parameters() const { return ParameterCounts::of(config); }
  // Of each weight in the layers' matrices that a row is multiplied by, on average. An FP8
  // checkpoint is taken to have all of those in FP8, and nothing else.
  double layer_weight_bytes() const;
  int64_t weight_bytes() const;
  // Whether a rank needs its own copy of the weights, even if they are not split.
  bool is_copied() const;
};

}  // namespace sfi
