// Values as Python prints them.
#pragma once

#include <string>

#include "text/jinja/value.h"

namespace sfi::jinja {

// `str(value)`. A string is returned as it is, and an undefined value is empty.
Text to_text(const Value& value, Budget& budget);

// `repr(value)`, all quoted if any string in it is.
Text to_repr(const Value& value, Budget& budget);

std::string float_repr(double number);

}  // namespace sfi::jinja
