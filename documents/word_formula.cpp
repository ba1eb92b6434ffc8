#include "documents/word_formula.h"

#include <fmt/ranges.h>

namespace sfi {

std::optional<std::string> formula_text(pugi::xml_node node,
                                        const std::function<std::string(pugi::xml_node)>& text_in) {
  const std::string_view name = local_name(node.name());
  const auto bracketed = [&](const char* before, pugi::xml_node part) {
    const std::string text = text_in(part);
    return text.empty() ? text : fmt::format("{}({})", before, text);
  };
  const auto sign = [&](const char* key, const char* usual) {
    return setting(child_named(node, fmt::format("{}Pr", name)), key).as_string(usual);
  };
  const auto terms = [&](const char* separator) {
    std::vector<std::string> texts;
    for (const pugi::xml_node child : node.children()) {
      if (local_name(child.name()) == "e") texts.push_back(text_in(child));
    }
    return fmt::to_string(fmt::join(texts, separator));
  };
  if (name == "num") return bracketed("", node);
  if (name == "den") return bracketed("/", node);
  if (name == "sup") return bracketed("^", node);
  if (name == "sub" || name == "lim") return bracketed("_", node);
  if (name == "fName") return text_in(node) + " ";
  if (name == "d") return sign("begChr", "(") + terms(sign("sepChr", "|")) + sign("endChr", ")");
  if (name == "mr") return "[" + terms(", ") + "]";
  if (name == "eqArr") return terms("; ");
  if (name == "nary") return sign("chr", "∫") + text_in(node);
  if (name != "rad") return std::nullopt;
  const std::string degree = bracketed("root", child_named(node, "deg"));
  return (degree.empty() ? "sqrt" : degree) + bracketed("", child_named(node, "e"));
}

}  // namespace sfi
