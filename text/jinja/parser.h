#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace sfi::jinja {

// Refuses bad syntax, and a tag, filter or test that we lack, with its line.
Block parse(std::string_view source);

}  // namespace sfi::jinja
