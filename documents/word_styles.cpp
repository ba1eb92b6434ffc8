#include "documents/word_styles.h"

namespace sfi {

pugi::xml_node found_in(const WordIndex& index, std::string_view id) {
  const auto found = index.find(id);
  return found == index.end() ? pugi::xml_node() : found->second;
}

WordStyles::WordStyles(WordPackage& package) {
  for (const pugi::xml_node style : package.part("styles").children())
    by_id_.emplace(attribute_named(style, "styleId").value(), style);
  by_id_.erase("");
}

void WordStyles::add_layers(pugi::xml_attribute id, std::string_view part, Layers& layers) const {
  constexpr int kMostBases = 16;  // styles may be based on each other in a circle
  pugi::xml_node style = find(id.value());
  for (int count = 0; !style.empty() && count < kMostBases; ++count) {
    layers.push_back(child_named(style, part));
    style = find(setting(style, "basedOn").value());
  }
}

WordStyles::Layers WordStyles::of_paragraph(pugi::xml_node properties) const {
  Layers layers{properties};
  add_layers(setting(properties, "pStyle"), "pPr", layers);
  return layers;
}

WordStyles::Layers WordStyles::of_run(pugi::xml_node properties,
                                      pugi::xml_node paragraph_properties) const {
  Layers layers{properties};
  add_layers(setting(properties, "rStyle"), "rPr", layers);
  add_layers(setting(paragraph_properties, "pStyle"), "rPr", layers);
  return layers;
}

}  // namespace sfi
