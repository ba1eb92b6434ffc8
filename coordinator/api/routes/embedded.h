#pragma once

#include <optional>
#include <string_view>

namespace sfi {

// The contents of a file embedded in the program at build time, by its path within coordinator/.
std::optional<std::string_view> embedded_file(std::string_view path);

}  // namespace sfi
