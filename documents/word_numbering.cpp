#include "documents/word_numbering.h"

#include <algorithm>

#include "documents/list_numbers.h"

namespace sfi {
namespace {

pugi::xml_node child_at_depth(pugi::xml_node parent, std::string_view name, int depth) {
  return parent.find_child([&](pugi::xml_node node) {
    return local_name(node.name()) == name && attribute_named(node, "ilvl").as_int() == depth;
  });
}

// Formats in other scripts and in words become plain digits.
std::string word_number(int64_t number, std::string_view format) {
  constexpr std::array<std::string_view, 5> kFormats{"decimal", "lowerLetter", "upperLetter",
                                                     "lowerRoman", "upperRoman"};
  if (format == "none") return "";
  if (format == "decimalZero" && number >= 0 && number < 10) return "0" + std::to_string(number);
  const size_t style = std::ranges::find(kFormats, format) - kFormats.begin();
  return list_number(number, static_cast<NumberStyle>(style % kFormats.size()), true);
}

}  // namespace

WordNumbering::WordNumbering(WordPackage& package, const WordStyles& styles) : styles_(styles) {
  for (const pugi::xml_node node : package.part("numbering").children()) {
    if (local_name(node.name()) == "num") {
      lists_.emplace(attribute_named(node, "numId").value(), node);
    } else {
      definitions_.emplace(attribute_named(node, "abstractNumId").value(), node);
    }
  }
  for (WordIndex* index : {&lists_, &definitions_}) index->erase("");
}

// A definition may only name a style, whose own list has the levels.
pugi::xml_node WordNumbering::definition_of(pugi::xml_node list) const {
  const auto direct = [&](pugi::xml_node of) {
    return found_in(definitions_, setting(of, "abstractNumId").value());
  };
  const pugi::xml_node style = styles_.find(setting(direct(list), "numStyleLink").value());
  if (style.empty()) return direct(list);
  const pugi::xml_node numbering = child_named(child_named(style, "pPr"), "numPr");
  return direct(found_in(lists_, setting(numbering, "numId").value()));
}

pugi::xml_node WordNumbering::level_of(pugi::xml_node list, int depth) const {
  const pugi::xml_node own = child_named(child_at_depth(list, "lvlOverride", depth), "lvl");
  return own.empty() ? child_at_depth(definition_of(list), "lvl", depth) : own;
}

int64_t WordNumbering::start_of(pugi::xml_node list, int depth) const {
  return setting(child_at_depth(list, "lvlOverride", depth), "startOverride")
      .as_int(setting(level_of(list, depth), "start").as_int());
}

std::string WordNumbering::next_number(pugi::xml_node list, int depth) {
  auto& counters = counters_[definition_of(list)];
  const pugi::xml_node restart =
      child_named(child_at_depth(list, "lvlOverride", depth), "startOverride");
  if (!restart.empty() && used_restarts_.insert(restart).second) counters.at(depth).reset();
  counters.at(depth) = counters.at(depth).value_or(start_of(list, depth) - 1) + 1;
  for (int other = 0; other < kNumLevels; ++other) {
    // A level that was skipped counts as begun. A deeper one starts again, unless it says not to.
    if (other < depth && !counters.at(other)) counters.at(other) = start_of(list, other);
    if (other > depth && depth < setting(level_of(list, other), "lvlRestart").as_int(kNumLevels))
      counters.at(other).reset();
  }
  const pugi::xml_node level = level_of(list, depth);
  if (std::string_view(setting(level, "numFmt").value()) == "bullet")
    return std::string(2 * static_cast<size_t>(depth), ' ') + "-";
  const bool is_all_digits = !child_named(level, "isLgl").empty();
  std::string label;
  for (std::string_view rest = setting(level, "lvlText").value(); !rest.empty();) {
    const int shown = rest.size() > 1 && rest[0] == '%' ? rest[1] - '1' : -1;
    if (shown < 0 || shown >= kNumLevels) {
      label += rest[0];
      rest.remove_prefix(1);
      continue;
    }
    const std::string_view format = setting(level_of(list, shown), "numFmt").value();
    label += word_number(counters.at(shown).value_or(0),
                         is_all_digits && format != "decimalZero" ? "decimal" : format);
    rest.remove_prefix(2);
  }
  return label;
}

std::string WordNumbering::next_label(pugi::xml_node properties) {
  pugi::xml_attribute id, depth, outline;
  for (const pugi::xml_node layer : styles_.of_paragraph(properties)) {
    if (id.empty()) id = setting(child_named(layer, "numPr"), "numId");
    if (depth.empty()) depth = setting(child_named(layer, "numPr"), "ilvl");
    if (outline.empty()) outline = setting(layer, "outlineLvl");
  }
  const unsigned rank = outline.as_uint(kNumLevels);
  const std::string heading(rank < kNumLevels ? rank + 1 : 0, '#');
  const pugi::xml_node list = found_in(lists_, id.value());
  const std::string number =
      list.empty() ? "" : next_number(list, std::clamp(depth.as_int(), 0, kNumLevels - 1));
  return heading + (heading.empty() || number.empty() ? "" : " ") + number;
}

}  // namespace sfi
