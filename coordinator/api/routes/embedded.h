#pragma once

#include <optional>
#include <string_view>

namespace sfi {

// The text of a file that the build put in the program, by its path within coordinator/.
std::optional<std::string_view> embedded_file(std::string_view path);

}  // namespace sfi
