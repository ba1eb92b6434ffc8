#include "text/jinja/unicode.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <array>

namespace sfi::jinja {
namespace {

utf8proc_category_t category(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  return category(code) >= first && category(code) <= last;
}

}  // namespace

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

bool is_line_break(char32_t code) {
  return (code >= 0x0A && code <= 0x0D) || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

bool is_letter(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_decimal(char32_t code) { return category(code) == UTF8PROC_CATEGORY_ND; }

bool is_digit(char32_t code) {
  constexpr std::u32string_view kRaisedAndCircled = U"⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉⓪①②③④⑤⑥⑦⑧⑨";
  return is_decimal(code) || kRaisedAndCircled.find(code) != std::u32string_view::npos;
}

bool is_numeric(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_alphanumeric(char32_t code) { return is_letter(code) || is_numeric(code); }

bool is_lower(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LL; }

bool is_upper(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LU; }

bool is_printable(char32_t code) {
  if (code < 0x80) return code >= 0x20 && code < 0x7F;
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

void append_in_case(std::string& text, char32_t code, Case wanted) {
  const bool raises = wanted == Case::upper || wanted == Case::title;
  if (code < 0x80) {
    const char32_t first = raises ? 'a' : 'A';
    text += static_cast<char>(code >= first && code < first + 26 ? code ^ 0x20U : code);
    return;
  }
  // utf8proc maps case one to one, but its folding spells out the letters that need more.
  const auto wide = static_cast<utf8proc_int32_t>(code);
  std::array<utf8proc_int32_t, 4> parts{};
  utf8proc_ssize_t count =
      utf8proc_decompose_char(wide, parts.data(), parts.size(), UTF8PROC_CASEFOLD, nullptr);
  const bool expands = count > 1 && (raises ? is_lower(code) : code == U'İ');
  if (wanted != Case::folded && !expands) {
    parts[0] = wide;
    count = 1;
  }
  for (utf8proc_ssize_t i = 0; i < count; ++i) {
    utf8proc_int32_t part = parts[i];
    if (wanted == Case::lower) part = utf8proc_tolower(part);
    if (wanted == Case::upper) part = utf8proc_toupper(part);
    if (wanted == Case::title && i == 0) part = utf8proc_totitle(part);
    append_char(text, part);
  }
}

std::string python_escape(char32_t code) {
  const auto number = static_cast<uint32_t>(code);
  if (code < 0x100) return fmt::format("\\x{:02x}", number);
  return code < 0x10000 ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

}  // namespace sfi::jinja
