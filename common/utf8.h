// UTF-8: validation, repair and decoding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace sfi {

struct Utf8Char {
  enum class State : uint8_t { valid, invalid, cut_short };
  State state;
  char32_t code;  // U+FFFD unless valid
  size_t size;    // bytes read; for bad input, the longest prefix of a valid character, or 1
};

// The first character of `text`, which is not empty.
Utf8Char first_char(std::string_view text);
// The last character of `text`, which is not empty.
Utf8Char last_char(std::string_view text);

// The bytes of the longest prefix whose characters all pass `test`.
template <typename Test>
size_t prefix_bytes(std::string_view text, Test test) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char c = first_char(text.substr(size));
    if (!test(c.code)) break;
    size += c.size;
  }
  return size;
}

template <typename Test>
size_t suffix_bytes(std::string_view text, Test test) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char c = last_char(text.substr(0, text.size() - size));
    if (!test(c.code)) break;
    size += c.size;
  }
  return size;
}

void append_char(std::string& text, char32_t code);

// The size of the longest prefix that is valid UTF-8.
size_t valid_utf8_bytes(std::string_view text);
inline bool is_utf8(std::string_view text) { return valid_utf8_bytes(text) == text.size(); }

// `bytes` with each bad sequence replaced by U+FFFD, as Python and Rust do.
std::string repair_utf8(std::string_view bytes);

// The size of `bytes` without a last character that more bytes could complete.
size_t size_without_partial_char(std::string_view bytes);

int64_t count_chars(std::string_view text);

// `text` with A to Z in lower case.
std::string ascii_lower(std::string_view text);

// Unicode's White_Space property.
bool is_white_space(char32_t code);

// `text` made safe for a terminal or a log: valid, on one line, control characters escaped.
std::string printable(std::string_view text);

// At most `max_bytes` of `text` as valid UTF-8, and then "..." if it had more.
std::string shortened(std::string_view text, size_t max_bytes);

// The start of `text`, short enough to quote in a message.
inline std::string excerpt(std::string_view text) { return shortened(text, 80); }

}  // namespace sfi
