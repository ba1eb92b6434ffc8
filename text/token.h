#pragma once

#include <cstdint>

namespace sfi {

using Token = int32_t;

inline constexpr Token kMaxVocabularySize = 1 << 22;

}  // namespace sfi
