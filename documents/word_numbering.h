#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>

#include "documents/word_styles.h"

namespace sfi {

// Word stores no clause's number. It counts the paragraphs of each list as it shows them, and so
// does this class.
class WordNumbering {
 public:
  // `styles` must outlive this.
  WordNumbering(WordPackage& package, const WordStyles& styles);

  // Takes each paragraph's properties in turn. Returns its label, such as "## 4.2", or nothing.
  std::string next_label(pugi::xml_node properties);

 private:
  static constexpr int kNumLevels = 9;

  pugi::xml_node definition_of(pugi::xml_node list) const;
  pugi::xml_node level_of(pugi::xml_node list, int depth) const;
  int64_t start_of(pugi::xml_node list, int depth) const;
  std::string next_number(pugi::xml_node list, int depth);

  const WordStyles& styles_;
  WordIndex lists_, definitions_;
  // Lists that have the same definition share their counters.
  std::map<pugi::xml_node, std::array<std::optional<int64_t>, kNumLevels>> counters_;
  std::set<pugi::xml_node> used_restarts_;
};

}  // namespace sfi
