#include "common/utf8.h"

#include <fmt/format.h>

#include <algorithm>

namespace sfi {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

}  // namespace

Utf8Char first_char(std::string_view text) {
  using State = Utf8Char::State;
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {State::valid, lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {State::invalid, kReplacement, 1};
  const size_t size = 2 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {State::cut_short, kReplacement, i};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {State::invalid, kReplacement, i};
    code = (code << 6) | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {State::valid, code, size};
}

Utf8Char last_char(std::string_view text) {
  for (size_t size = 1; size <= 4 && size <= text.size(); ++size) {
    const Utf8Char c = first_char(text.substr(text.size() - size));
    if (c.state == Utf8Char::State::valid && c.size == size) return c;
  }
  return {Utf8Char::State::invalid, kReplacement, 1};
}

void append_char(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int extra = 1 + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>((0xFF80U >> extra) | (code >> (6 * extra)));
  for (int i = extra - 1; i >= 0; --i)
    text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU));
}

size_t valid_utf8_bytes(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char c = first_char(text.substr(size));
    if (c.state != Utf8Char::State::valid) break;
    size += c.size;
  }
  return size;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Utf8Char c = first_char(bytes);
    append_char(text, c.code);
    bytes.remove_prefix(c.size);
  }
  return text;
}

size_t size_without_partial_char(std::string_view bytes) {
  for (size_t back = 1; back <= std::min<size_t>(3, bytes.size()); ++back) {
    const size_t start = bytes.size() - back;
    if (is_continuation(bytes[start])) continue;
    if (first_char(bytes.substr(start)).state == Utf8Char::State::cut_short) return start;
    break;
  }
  return bytes.size();
}

int64_t count_chars(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation);
}

bool is_white_space(char32_t code) {
  return (code >= 0x09 && code <= 0x0D) || code == 0x20 || code == 0x85 || code == 0xA0 ||
         code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 ||
         code == 0x202F || code == 0x205F || code == 0x3000;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Utf8Char c = first_char(text);
    if (c.code < 0x20 || (c.code >= 0x7F && c.code < 0xA0)) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned>(c.code));
    } else {
      append_char(shown, c.code);
    }
    text.remove_prefix(c.size);
  }
  return shown;
}

std::string ascii_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string shortened(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return repair_utf8(text);
  text = text.substr(0, max_bytes);
  return repair_utf8(text.substr(0, size_without_partial_char(text))) + "...";
}

}  // namespace sfi
