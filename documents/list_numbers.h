#pragma once

#include <cstdint>
#include <string>

namespace sfi {

enum class NumberStyle : uint8_t { decimal, lower_letter, upper_letter, lower_roman, upper_roman };

// The number of a list's item. Past z, Word's letters double (aa, bb), and HTML's count on (aa,
// ab).
std::string list_number(int64_t number, NumberStyle style, bool doubles_letters);

}  // namespace sfi
