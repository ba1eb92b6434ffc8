#include "text/grammar/schema.h"

#include <xgrammar/grammar.h>

#include <boost/algorithm/string/replace.hpp>
#include <set>

#include "common/error.h"
#include "common/utf8.h"
#include "text/grammar/patterns.h"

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

// Whether every value of `other` has a type that `node` allows.
bool keeps_to_type(const OrderedJson& node, const OrderedJson& other) {
  const auto is_allowed = [&](const OrderedJson& value) { return allows_type_of(node, value); };
  if (other.contains("const")) return is_allowed(other.at("const"));
  if (other.contains("enum")) return std::ranges::all_of(other.at("enum"), is_allowed);
  return other.contains("type") &&
         std::ranges::all_of(other.at("type"), [&](const OrderedJson& type) {
           return allows_type(node, type.get<std::string>().c_str());
         });
}

[[noreturn]] void refuse_sibling(const Pointer& place, const char* keyword, const char* alone) {
  refuse_keyword(place, keyword, fmt::format("would not be enforced beside '{}': keep one", alone));
}

void erase_elements(OrderedJson& array, const auto& is_unwanted) {
  if (array.is_array()) std::erase_if(array.get_ref<OrderedJson::array_t&>(), is_unwanted);
}

// Rewrites what older drafts and zod write into the forms that xgrammar reads.
void modernise(OrderedJson& node) {
  if (node.contains("items") && node.at("items").is_array()) {
    node["prefixItems"] = OrderedJson(node.at("items"));
    node["items"] = node.value("additionalItems", OrderedJson(false));
  }
  if (node.contains("anyOf")) {
    erase_elements(node.at("anyOf"), [](const OrderedJson& branch) {
      return branch.contains("not") && branch.at("not") == OrderedJson::object();
    });
  }
  if (!node.contains("enum")) return;
  erase_elements(node.at("enum"),
                 [&](const OrderedJson& value) { return !allows_type_of(node, value); });
  if (node.contains("const") && node.at("enum") == OrderedJson::array({node.at("const")}))
    node.erase("enum");
}

// xgrammar writes a bounded number with six decimals, and an integer's bounds in 64 bits.
void settle_bounds(OrderedJson& node, const Pointer& place) {
  constexpr int64_t kLargest = INT64_MAX - 1;
  const char* low = first_of(node, {"exclusiveMinimum", "minimum"});
  const char* high = first_of(node, {"exclusiveMaximum", "maximum"});
  if (allows_type(node, "integer")) {
    if (low != nullptr && node.at(low).get<double>() < -9.2e18) node[low] = -kLargest;
    if (high != nullptr && node.at(high).get<double>() > 9.2e18) node[high] = kLargest;
  }
  if (allows_type(node, "number") && low != nullptr && high != nullptr &&
      node.at(high).get<double>() - node.at(low).get<double>() < 2e-6)
    refuse_keyword(place, high, "leaves no range of six decimals: widen it, or use 'const'");
}

// To JSON Schema a `format` is an annotation, so it gives way to the other rules. xgrammar keeps
// quotes and control characters out of a match only if it can make the pattern into an automaton.
void settle_string(OrderedJson& node, const Pointer& place) {
  const std::string format = node.value("format", "");
  if (first_of(node, {"pattern", "minLength", "maxLength"}) != nullptr) {
    node.erase("format");
  } else if (const std::optional<std::string> pattern = pattern_of_format(format)) {
    node.erase("format");
    node["pattern"] = *pattern;
    return;
  }
  if (!node.contains("pattern")) return;
  node["pattern"] = with_escapes(with_open_end(node.at("pattern").get<std::string>()));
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
  const OrderedJson patterns = node.value("patternProperties", OrderedJson());
  for (const auto& [pattern, values] : patterns.items()) {
    node["propertyNames"] = {{"pattern", pattern}};
    node["additionalProperties"] = values;
  }
  node.erase("patternProperties");
  if (node.contains("type") &&
      first_of(node, {"properties", "additionalProperties", "unevaluatedProperties"}) == nullptr)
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
  for (const char* keyword : {"properties", "prefixItems", "anyOf", "oneOf", "allOf"}) {
    if (!node.contains(keyword) || !node.at(keyword).is_structured()) continue;
    for (const auto& member : node.at(keyword).items())
      children.push_back(place / keyword / member.key());
  }
  return children;
}

}  // namespace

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
  modernise(node);
  if (const char* alone = first_of(node, kAlone)) {
    check_siblings(place, alone);
    if (!node.contains("$ref")) return children_of(node, place);
    resolve(place);
    references_.push_back(place);
    return {target_of(place)};
  }
  const bool is_of_keys = !place.empty() && place.back() == "propertyNames";
  if (!node.contains("type") && !is_of_keys && first_of(node, kOfMembers) == nullptr) {
    for (const Keywords keywords : {kOfScalars, kOfContainers}) {
      if (const char* keyword = first_of(node, keywords))
        refuse_keyword(place, keyword, "would not be enforced without a 'type': add one");
    }
  }
  if (allows_type(node, "string")) settle_string(node, place);
  settle_bounds(node, place);
  settle_containers(node, place);
  return children_of(node, place);
}

void EnforcedSchema::check_siblings(const Pointer& place, const char* alone) const {
  const OrderedJson& node = at(place);
  for (const Keywords keywords : {kAlone, kOfScalars, kOfMembers, kOfContainers}) {
    if (const char* other = first_of(node, keywords, alone)) refuse_sibling(place, other, alone);
  }
  if (!node.contains("type")) return;
  const bool has_branches = std::string_view(alone).ends_with("Of");
  for (const Pointer& each : has_branches ? children_of(node, place) : std::vector{place}) {
    if (!keeps_to_type(node, at(resolve(each)))) refuse_sibling(place, "type", alone);
  }
}

// Pydantic writes a tagged union as references, which xgrammar cannot tell apart. Once each
// alternative must have a tag of its own, any of them is exactly one of them.
void EnforcedSchema::settle_tagged_union(const Pointer& place) {
  const std::string tag = at(place).at("discriminator").value("propertyName", "");
  std::vector<Pointer> branches;
  std::set<std::string> values;
  for (size_t i = 0; i < at(place).at("oneOf").size(); ++i) {
    const Pointer field = branches.emplace_back(resolve(place / "oneOf" / i)) / "properties" / tag;
    if (!root_.contains(field)) return;
    const OrderedJson& own = at(resolve(field));
    if (first_of(own, {"const", "enum"}) == nullptr) return;
    for (const OrderedJson& value :
         own.contains("const") ? OrderedJson::array({own.at("const")}) : own.at("enum")) {
      if (!values.insert(value.dump()).second) return;
    }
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
  // In a string of bounded length, xgrammar allows control characters, and no escapes. Counting
  // escapes would make each mask slow, so they come only past the minimum, if there is no maximum.
  boost::replace_all(text, R"([^\"\\\r\n])", R"([^\0-\x1f\"\\])");
  boost::replace_all(text, R"(, -1} "\"")", R"(, -1} ("\\" [\"\\nrt] [^\0-\x1f\"\\]*)* "\"")");
  return with_long_escapes(text);
}

}  // namespace sfi
