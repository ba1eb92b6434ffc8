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
  int64_t weight_bytes() const { return parameters().total * size_of(weight_type); }
};

}  // namespace sfi
