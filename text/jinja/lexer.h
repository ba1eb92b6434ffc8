// From a template's source to lexemes, with Jinja's `trim_blocks` and `lstrip_blocks` on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"

namespace sfi::jinja {

struct Lexeme {
  enum class Kind : uint8_t { text, name, string, integer, real, symbol, end };

  Kind kind;
  std::string text;  // a string without its escapes, a number without underscores, "{%", "+", ...
  int line;
};

// `source` must be valid UTF-8. The last lexeme is always of the kind `end`.
std::vector<Lexeme> lex(std::string_view source);

// Throws "line LINE: PROBLEM".
template <typename... Args>
[[noreturn]] void refuse_at(int line, fmt::format_string<Args...> problem, Args&&... args) {
  refuse("line {}: {}", line, fmt::format(problem, std::forward<Args>(args)...));
}

}  // namespace sfi::jinja
