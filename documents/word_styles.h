#pragma once

#include <map>

#include "documents/word_package.h"

namespace sfi {

using WordIndex = std::map<std::string, pugi::xml_node, std::less<>>;

// An empty node if there is none.
pugi::xml_node found_in(const WordIndex& index, std::string_view id);

// A Word file's styles. A setting is taken from the first of the layers that has it.
class WordStyles {
 public:
  using Layers = std::vector<pugi::xml_node>;

  explicit WordStyles(WordPackage& package);

  pugi::xml_node find(std::string_view id) const { return found_in(by_id_, id); }
  // A paragraph's own properties, then its style's, then those of the styles below that.
  Layers of_paragraph(pugi::xml_node properties) const;
  // The same for a run, followed by what its paragraph's style says of runs.
  Layers of_run(pugi::xml_node properties, pugi::xml_node paragraph_properties) const;

 private:
  void add_layers(pugi::xml_attribute id, std::string_view part, Layers& layers) const;

  WordIndex by_id_;
};

}  // namespace sfi
