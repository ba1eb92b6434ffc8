#include "text/space_marks.h"

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

std::vector<JsonField> steps_of(const std::optional<JsonField>& part, const std::string& list) {
  if (!part) return {};
  if (part->at("type").string() == "Sequence") return part->at(list).elements();
  return {*part};
}

bool finds_spaces(const JsonField& step) {
  return step.at("pattern").string_or("String", "") == " ";
}

SpacePrefix read_metaspace(const JsonField& step) {
  if (step.at("replacement").string() != kSpaceMark)
    step.at("replacement").reject_as_not(std::string(kSpaceMark));
  if (step.boolean_or("split", true)) step.reject("splits at spaces, which is not supported");
  const std::string scheme = step.string_or("prepend_scheme", "always");
  if (scheme == "never" || !step.boolean_or("add_prefix_space", true)) return SpacePrefix::none;
  return scheme == "first" ? SpacePrefix::first_piece : SpacePrefix::each_piece;
}

}  // namespace

std::string without_space_marks(std::string_view spelling) {
  return boost::replace_all_copy(std::string(spelling), kSpaceMark, " ");
}

SpacePrefix read_space_marks(const JsonField& settings) {
  SpacePrefix prefix = SpacePrefix::none;
  bool marks = false;
  for (const JsonField& step : steps_of(settings.find("normalizer"), "normalizers")) {
    const std::string& type = step.at("type").string();
    if (type == "Prepend" && step.at("prepend").string() == kSpaceMark &&
        prefix == SpacePrefix::none) {
      prefix = SpacePrefix::each_stretch;
    } else if (type == "Replace" && finds_spaces(step) &&
               step.at("content").string() == kSpaceMark) {
      marks = true;
    } else {
      step.at("type").reject_as_not("a step that marks spaces, in a tokenizer with byte fallback");
    }
  }
  for (const JsonField& step : steps_of(settings.find("pre_tokenizer"), "pretokenizers")) {
    const std::string& type = step.at("type").string();
    if (type == "Metaspace" && prefix == SpacePrefix::none) {
      prefix = read_metaspace(step);
      marks = true;
    } else if (type != "Split" || !finds_spaces(step) || step.boolean_or("invert", false) ||
               !marks) {
      // Gemma splits at spaces, when none are left.
      step.at("type").reject_as_not("Metaspace, in a tokenizer with byte fallback");
    }
  }
  if (!marks) settings.reject("has byte fallback and does not mark spaces, which is not supported");
  return prefix;
}

}  // namespace sfi
