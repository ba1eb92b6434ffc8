#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/quoted_text.h"

namespace sfi {

// Unicode Normalization Form C of valid UTF-8, as the `tokenizers` library computes it.
std::string to_nfc(std::string_view text);

// The same text, with `quoted` moved along. A character made from any quoted byte is quoted.
QuotedText to_nfc(std::string_view text, std::span<const ByteRange> quoted);

}  // namespace sfi
