#pragma once

#include <functional>
#include <optional>

#include "documents/word_package.h"

namespace sfi {

// Writes a part of a formula on one line, with the brackets and signs that Word only draws.
// `text_in` gives the text of a node's children. Gives nothing for any other node.
std::optional<std::string> formula_text(pugi::xml_node node,
                                        const std::function<std::string(pugi::xml_node)>& text_in);

}  // namespace sfi
