// What can be told about a template's names without rendering it.
#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace sfi::jinja {

bool reads_variable(const Block& block, std::string_view name);

// Refuses a call of a function or method that neither we nor the template define, and a filter or
// test that we lack whose name is passed to `map`, `select` and their like.
void check_names(const Block& program);

}  // namespace sfi::jinja
