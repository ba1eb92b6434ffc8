// Python's two kinds of string formatting. The pattern's own bytes keep their quoting, so that a
// control token in it survives a user's text beside it.
#pragma once

#include "text/jinja/object.h"

namespace sfi::jinja {

// `pattern % values`
Text format_percent(const Text& pattern, const Value& values, Budget& budget);

// `pattern.format(...)`
Text format_braces(const Text& pattern, const Arguments& arguments, Budget& budget);

}  // namespace sfi::jinja
