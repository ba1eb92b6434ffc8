// One value in a formatted string.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace sfi::jinja {

// The parts of Python's format specification. A zero is a part that is absent.
struct FieldStyle {
  std::string fill = " ";
  char align = 0;  // < > ^ or =
  char sign = 0;   // + or a space
  bool alternate = false;
  int64_t width = 0;
  char grouping = 0;  // , or _
  std::optional<int64_t> precision;
  char type = 0;
};

Text format_field(const Value& value, const FieldStyle& style, Budget& budget);

}  // namespace sfi::jinja
