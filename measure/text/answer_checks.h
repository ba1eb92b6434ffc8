// Whether a model did what the benchmark asked. A model that did not may still be fast.
#pragma once

#include <string_view>

namespace sfi {

// Whether `answer` follows `expected` for nine tenths of the shorter one, and for some words at
// least. White space does not count.
bool copies(std::string_view answer, std::string_view expected);

// Whether `answer` is at least a sentence long, and does not go round in a loop.
bool is_prose(std::string_view answer);

}  // namespace sfi
