// Regular expressions, in the forms that xgrammar needs.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sfi {

// The same regular expression in printable ASCII, which xgrammar can make into an automaton.
std::string with_escapes(std::string_view pattern);

// xgrammar matches a whole string, which fits any pattern of a schema. But one that is anchored at
// one end only is meant to allow more at the other, so this adds that.
std::string with_open_end(const std::string& pattern);

// For the formats where xgrammar's own allow a 31st of February, leap seconds or leading zeros.
std::optional<std::string> pattern_of_format(std::string_view format);

}  // namespace sfi
