// Writing JSON as Python's `json.dumps` does.
#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace sfi::jinja {

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

// Makes all of `out` quoted if any string in `value` is.
void write_json(const Value& value, const JsonStyle& style, TextBuilder& out);

}  // namespace sfi::jinja
