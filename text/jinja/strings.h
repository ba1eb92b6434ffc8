// Python's string operations, shared by methods, filters and operators. Quoted bytes stay quoted.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/jinja/builtin.h"

namespace sfi::jinja {

// These return the byte offset of `part` in `text`, or npos.
size_t find_first(std::string_view text, std::string_view part, Budget& budget);
size_t find_last(std::string_view text, std::string_view part, Budget& budget);

// Where a character starts, counted from the end if `index` is negative, and clamped to the text.
size_t char_offset(std::string_view text, int64_t index, Budget& budget);

enum class Side : uint8_t { left, right, both };

// Strips any of `chars` from `side`, or white space if `chars` is None.
Text strip(const Text& text, const Value& chars, Side side, Budget& budget);

// Splits at `separator`, or at white space if it is None. A negative `max_splits` is no limit.
std::vector<Value> split(const Text& text, const Value& separator, int64_t max_splits, Side from,
                         Budget& budget);

std::vector<Value> split_lines(const Text& text, bool keep_ends, Budget& budget);

// A negative `count` is no limit.
Text replace(const Text& text, const Text& old, const Text& with, int64_t count, Budget& budget);

// Adds `fill` on `side`, up to `width` characters.
Text pad(const Text& text, int64_t width, const Text& fill, Side side, Budget& budget);

Text escape_html(const Text& text, Budget& budget);

enum class Casing : uint8_t {
  lower,
  upper,
  folded,
  swapped,
  sentence,     // capitalize
  title,        // Python's: a word starts after any character without case
  jinja_title,  // a word starts after white space, a hyphen or an opening bracket
};

// The whole result is quoted if any part of `text` is.
Text change_case(const Text& text, Casing casing, Budget& budget);

// Whether it has a character of that case, and none of the other.
bool is_all_in_case(const Text& text, bool upper, Budget& budget);

// Builtins that serve both as a method and as a filter or test.
template <Side At>
Value strip_side(const Call& call) {
  return Value(strip(call.text(), call.or_none("chars"), At, call.budget()));
}

template <Casing Wanted>
Value in_case(const Call& call) {
  return Value(change_case(call.text(), Wanted, call.budget()));
}

template <bool Upper>
Value is_in_case(const Call& call) {
  return Value::boolean(is_all_in_case(call.text(), Upper, call.budget()));
}

}  // namespace sfi::jinja
