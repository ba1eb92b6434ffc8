// Characters as Python classes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/utf8.h"

namespace sfi::jinja {

bool is_space(char32_t code);
bool is_line_break(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_digit(char32_t code);
bool is_numeric(char32_t code);
bool is_alphanumeric(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);
bool is_printable(char32_t code);

inline bool is_cased(char32_t code) { return is_lower(code) || is_upper(code); }

enum class Case : uint8_t { lower, upper, title, folded };

// One character may become several, as ß becomes SS.
void append_in_case(std::string& text, char32_t code, Case wanted);

// Such as \xe9 or \u200b.
std::string python_escape(char32_t code);

}  // namespace sfi::jinja
