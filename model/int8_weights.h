#pragma once

#include <optional>

#include "common/range.h"
#include "model/safetensors.h"

namespace sfi {

enum class WeightType : uint8_t { stored, int8 };

constexpr const char* name_of(WeightType type) {
  return type == WeightType::int8 ? "int8" : "auto";
}

// Each row's largest element becomes 127 steps of its scale. With `columns`, only those are read
// and kept. `bytes` is `matrix_bytes` long and aligned for floats.
HostTensor quantize(const HostTensor& matrix, std::span<std::byte> bytes, int num_threads,
                    std::optional<Range> columns = std::nullopt);

}  // namespace sfi
