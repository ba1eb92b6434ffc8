#include "text/grammar/schema.h"

#include <fmt/ranges.h>
#include <xgrammar/grammar.h>

#include <boost/algorithm/string/replace.hpp>
#include <set>

#include "common/error.h"
#include "common/utf8.h"

namespace sfi {
namespace {

using Pointer = EnforcedSchema::Pointer;
using Keywords = std::initializer_list<const char*>;

constexpr Keywords kNeverEnforced{
    "not",          "if",       "dependentRequired", "dependentSchemas",
    "dependencies", "contains", "$dynamicRef",       "$recursiveRef"};
// xgrammar obeys the first of these that a schema has, and nothing beside it.
constexpr Keywords kAlone{"$ref", "const", "enum", "anyOf", "oneOf", "allOf"};
constexpr Keywords kOfScalars{"minimum",    "maximum",   "exclusiveMinimum", "exclusiveMaximum",
                              "multipleOf", "minLength", "maxLength",        "pattern"};
// Without a `type`, one of these stands for it.
constexpr Keywords kOfMembers{"properties", "additionalProperties", "unevaluatedProperties",
                              "items",      "prefixItems",          "unevaluatedItems"};
constexpr Keywords kOfContainers{"required",      "patternProperties", "propertyNames", "minItems",
                                 "minProperties", "maxProperties",     "maxItems"};
constexpr Keywords kFormats{"date",          "time",
                            "date-time",     "duration",
                            "email",         "hostname",
                            "ipv4",          "ipv6",
                            "uuid",          "uri",
                            "uri-template",  "json-pointer",
                            "uri-reference", "relative-json-pointer"};

[[noreturn]] void refuse_keyword(
    const Pointer& place, std::string_view keyword,
    const std::string& problem = "would not be enforced: leave it out") {
  refuse("'{}' at #{} {}", keyword, excerpt(place.to_string()), problem);
}

const char* first_of(const OrderedJson& node, Keywords keywords, std::string_view but = "") {
  const auto* found = std::ranges::find_if(
      keywords, [&](const char* keyword) { return keyword != but && node.contains(keyword); });
  return found == keywords.end() ? nullptr : *found;
}

bool allows_type(const OrderedJson& node, const char* type) {
  const OrderedJson given = node.value("type", OrderedJson(type));
  return std::find(given.begin(), given.end(), type) != given.end();
}

bool allows_type_of(const OrderedJson& node, const OrderedJson& value) {
  const bool is_whole = value.is_number() && std::trunc(value.get<double>()) == value;
  return allows_type(node, value.type_name()) || (is_whole && allows_type(node, "integer"));
}

void check_siblings(OrderedJson& node, const Pointer& place, const std::string& alone) {
  for (const Keywords keywords : {kAlone, kOfScalars, kOfMembers, kOfContainers}) {
    if (const char* other = first_of(node, keywords, alone))
      refuse_keyword(place, other,
                     fmt::format("would not be enforced beside '{}': keep one", alone));
  }
  if (!node.contains("type")) return;
  const OrderedJson& given = node.at(alone);
  const auto agrees = [&](const OrderedJson& each) {
    if (alone == "enum") return allows_type_of(node, each);
    return each.contains("type") && each.at("type") == node.at("type");
  };
  if (alone == "const" ? allows_type_of(node, given) : std::ranges::all_of(given, agrees)) return;
  if (alone != "enum")
    refuse_keyword(place, "type",
                   fmt::format("would not be enforced beside '{}': keep one", alone));
  OrderedJson kept = OrderedJson::array();
  std::ranges::copy_if(given, std::back_inserter(kept), agrees);
  node["enum"] = std::move(kept);
}

// xgrammar keeps quotes and control characters out of a match only if it can make the pattern into
// an automaton, which it prints as "Regex(".
void check_string(const OrderedJson& node, const Pointer& place) {
  if (node.contains("format") && std::ranges::count(kFormats, node.at("format")) == 0) {
    refuse_keyword(place, "format",
                   fmt::format("would not be enforced: leave it out, or use one of {}",
                               fmt::join(kFormats, ", ")));
  }
  if (!node.contains("pattern")) return;
  if (node.contains("format"))
    refuse_keyword(place, "pattern", "would not be enforced beside 'format': keep one");
  const OrderedJson alone = {{"type", "string"}, {"pattern", node.at("pattern")}};
  if (xgrammar::Grammar::FromJSONSchema(alone.dump()).ToString().find("json_string=true") ==
      std::string::npos)
    refuse_keyword(place, "pattern", "would not be enforced: simplify it, or leave it out");
}

// xgrammar prints two digits after \x, but reads as many as follow.
std::string with_long_escapes(std::string_view printed) {
  std::string text;
  for (bool is_escaped = false; const char c : printed) {
    text += is_escaped && c == 'x' ? "u00" : std::string(1, c);
    is_escaped = !is_escaped && c == '\\';
  }
  return text;
}

// xgrammar writes only the members that a schema lists, unless it allows others in so many words.
void settle_containers(OrderedJson& node, const Pointer& place) {
  if (allows_type(node, "array") && node.contains("type") &&
      first_of(node, {"items", "prefixItems", "unevaluatedItems"}) == nullptr)
    node["items"] = true;
  if (!allows_type(node, "object")) return;
  const char* keyed = first_of(node, {"patternProperties", "propertyNames"});
  if (keyed != nullptr &&
      (first_of(node, {"properties", "required", "patternProperties", "propertyNames"}, keyed) !=
           nullptr ||
       node.value("patternProperties", OrderedJson()).size() > 1))
    refuse_keyword(place, keyed, "would not be enforced beside other rules for keys: keep one");
  if (node.contains("type") &&
      first_of(node, {"properties", "additionalProperties", "unevaluatedProperties",
                      "patternProperties"}) == nullptr)
    node["additionalProperties"] = true;
  const OrderedJson others =
      node.value("additionalProperties", node.value("unevaluatedProperties", OrderedJson()));
  for (const OrderedJson& name : node.value("required", OrderedJson::array())) {
    if (!node["properties"].contains(name))
      node["properties"][name.get<std::string>()] = others.is_null() ? OrderedJson(true) : others;
  }
  // A key that the schema does not list may come twice, and then counts once.
  if (node.value("minProperties", 0) > 1 &&
      (keyed != nullptr || (!others.is_null() && others != false)))
    refuse_keyword(place, "minProperties");
}

std::vector<Pointer> children_of(const OrderedJson& node, const Pointer& place) {
  std::vector<Pointer> children;
  for (const char* keyword : {"items", "unevaluatedItems", "additionalProperties",
                              "unevaluatedProperties", "propertyNames"}) {
    if (node.contains(keyword)) children.push_back(place / keyword);
  }
  for (const char* keyword :
       {"properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf"}) {
    if (!node.contains(keyword) || !node.at(keyword).is_structured()) continue;
    for (const auto& member : node.at(keyword).items())
      children.push_back(place / keyword / member.key());
  }
  return children;
}

}  // namespace

std::string with_escapes(std::string_view pattern) {
  std::string escaped;
  while (!pattern.empty()) {
    const Utf8Char c = first_char(pattern);
    const auto code = static_cast<uint32_t>(c.code);
    escaped += code >= 0x20 && code < 0x7f ? std::string(1, pattern.front())
                                           : fmt::format("\\u{{{:x}}}", code);
    pattern.remove_prefix(c.size);
  }
  return escaped;
}

EnforcedSchema::EnforcedSchema(OrderedJson root) : root_(std::move(root)) {
  std::set<std::string> seen;
  for (std::vector<Pointer> places{Pointer()}; !places.empty();) {
    const Pointer place = std::move(places.back());
    places.pop_back();
    if (seen.insert(place.to_string()).second)
      std::ranges::move(check(place), std::back_inserter(places));
  }
}

Pointer EnforcedSchema::target_of(const Pointer& place) const {
  const auto address = at(place).at("$ref").get<std::string>();
  if (address == "#" || (address.starts_with("#/") && root_.contains(Pointer(address.substr(1)))))
    return Pointer(address.substr(1));
  refuse_keyword(place, "$ref", "must name a part of this schema, such as #/$defs/Name");
}

Pointer EnforcedSchema::resolve(Pointer place) const {
  constexpr int kMostLinks = 64;
  for (int links = 0; at(place).contains("$ref"); ++links) {
    if (links == kMostLinks) refuse_keyword(place, "$ref", "leads to no schema but itself");
    place = target_of(place);
  }
  return place;
}

// Returns the places that this schema depends on.
std::vector<Pointer> EnforcedSchema::check(const Pointer& place) {
  if (at(place).is_boolean()) return {};
  if (!at(place).is_object())
    refuse("#{} must be a schema: an object or a boolean", excerpt(place.to_string()));
  if (at(place).contains("oneOf") && at(place).contains("discriminator"))
    settle_tagged_union(place);
  OrderedJson& node = root_.at(place);
  if (const char* keyword = first_of(node, kNeverEnforced)) refuse_keyword(place, keyword);
  if (node.value("uniqueItems", false)) refuse_keyword(place, "uniqueItems");
  if (node.contains("const") &&
      node.value("enum", OrderedJson()) == OrderedJson::array({node.at("const")}))
    node.erase("enum");
  if (const char* alone = first_of(node, kAlone)) {
    check_siblings(node, place, alone);
    if (!node.contains("$ref")) return children_of(node, place);
    resolve(place);
    references_.push_back(place);
    return {target_of(place)};
  }
  const bool is_of_keys = !place.empty() && place.back() == "propertyNames";
  if (!node.contains("type") && !is_of_keys && first_of(node, kOfMembers) == nullptr) {
    for (const Keywords keywords : {kOfScalars, kOfContainers, Keywords{"format"}}) {
      if (const char* keyword = first_of(node, keywords))
        refuse_keyword(place, keyword, "would not be enforced without a 'type': add one");
    }
  }
  if (node.contains("pattern"))
    node["pattern"] = with_escapes(node.at("pattern").get<std::string>());
  if (allows_type(node, "string")) check_string(node, place);
  settle_containers(node, place);
  return children_of(node, place);
}

// Pydantic writes a tagged union as references, which xgrammar cannot tell apart. Once each
// alternative must have a tag of its own, any of them is exactly one of them.
void EnforcedSchema::settle_tagged_union(const Pointer& place) {
  const std::string tag = at(place).at("discriminator").value("propertyName", "");
  std::vector<Pointer> branches;
  std::set<std::string> values;
  for (size_t i = 0; i < at(place).at("oneOf").size(); ++i) {
    const Pointer value =
        branches.emplace_back(resolve(place / "oneOf" / i)) / "properties" / tag / "const";
    if (!root_.contains(value) || !values.insert(at(value).dump()).second) return;
  }
  if (at(place).contains("anyOf")) return;
  for (const Pointer& branch : branches) root_.at(branch)["required"].push_back(tag);
  OrderedJson& node = root_.at(place);
  node["anyOf"] = OrderedJson(node.at("oneOf"));
  node.erase("oneOf");
}

std::string EnforcedSchema::ebnf(const Pointer& place) const {
  OrderedJson whole = {{"$ref", "#/whole" + place.to_string()}, {"whole", root_}};
  for (const Pointer& each : references_)
    whole["whole"].at(each)["$ref"] = "#/whole" + target_of(each).to_string();
  std::string text = xgrammar::Grammar::FromJSONSchema(whole.dump(), false).ToString();
  // In a string of bounded length, xgrammar allows control characters that JSON does not.
  boost::replace_all(text, R"([^\"\\\r\n])", R"([^\0-\x1f\"\\])");
  return with_long_escapes(text);
}

}  // namespace sfi
