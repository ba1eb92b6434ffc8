#include "coordinator/api/answers/xml_arguments.h"

#include <boost/algorithm/string/trim.hpp>
#include <nlohmann/json.hpp>
#include <set>

namespace sfi {
namespace {

// The types that a parameter's schema allows.
class AllowedTypes {
 public:
  explicit AllowedTypes(const Json& root) : root_(root) {}

  // Follows references for as long as they lead somewhere.
  const Json* resolve(const Json* schema) {
    try {
      while (schema->contains("$ref") && ++num_visits_ <= kMostVisits)
        schema = &root_.at(Json::json_pointer(schema->at("$ref").get<std::string>().erase(0, 1)));
      return schema;
    } catch (const Json::exception&) {
      return schema;
    }
  }

  ValueKind kind_of(const Json& schema, bool is_enforced) {
    add(schema, true);
    const bool has_null = types_.erase("null") > 0;
    if (types_ != std::set<Json>{"string"} ||
        (is_enforced && (is_ruled_ || (has_null && has_enum_))))
      return ValueKind::json;
    return has_null ? ValueKind::text_or_null : ValueKind::text;
  }

 private:
  static constexpr int kMostVisits = 64;

  void add(const Json& given, bool is_top) {
    const Json& schema = *resolve(&given);
    for (const char* keyword : {"pattern", "format", "minLength", "maxLength", "const", "oneOf"})
      is_ruled_ |= schema.contains(keyword);
    has_enum_ |= schema.contains("enum");
    is_ruled_ |= has_enum_ && !is_top;
    if (schema.contains("enum") && !schema.contains("type")) {
      for (const Json& value : schema.at("enum")) types_.insert(value.type_name());
    } else if (schema.contains("const")) {
      types_.insert(schema.at("const").type_name());
    } else if (!add_branches(schema)) {
      const Json listed = schema.contains("type") ? schema.at("type") : "any";
      types_.insert(listed.begin(), listed.end());
    }
  }

  bool add_branches(const Json& schema) {
    for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
      if (!schema.contains(keyword) || ++num_visits_ > kMostVisits) continue;
      for (const Json& branch : schema.at(keyword)) add(branch, false);
      return true;
    }
    return false;
  }

  const Json& root_;
  std::set<Json> types_;
  bool is_ruled_ = false, has_enum_ = false;
  int num_visits_ = 0;
};

// Templates print earlier calls' scalars as Python does, and models copy that.
std::optional<std::string> as_json(std::string_view given) {
  const std::string text = boost::trim_copy(std::string(given));
  if (text == "None") return "null";
  if (text == "True" || text == "False") return text == "True" ? "true" : "false";
  return Json::accept(text) ? std::optional(text) : std::nullopt;
}

void append_escaped(std::string_view bytes, std::string& json) {
  for (const char c : bytes) {
    if (static_cast<unsigned char>(c) >= 0x20 && c != '"' && c != '\\') {
      json += c;
      continue;
    }
    const std::string quoted = dump_json(std::string(1, c));
    json.append(quoted, 1, quoted.size() - 2);
  }
}

}  // namespace

ValueKinds value_kinds_of(const Json& schema, bool is_enforced) {
  ValueKinds kinds;
  const Json& object = *AllowedTypes(schema).resolve(&schema);
  if (!object.contains("properties")) return kinds;
  for (const auto& [name, given] : object.at("properties").items())
    kinds[name] = AllowedTypes(schema).kind_of(given, is_enforced);
  return kinds;
}

XmlArguments::XmlArguments(const OutputFormat& format, const std::string& tool)
    : is_enforced_(format.tool_schemas.contains(tool)) {
  if (format.value_kinds.contains(tool)) kinds_ = &format.value_kinds.at(tool);
}

bool XmlArguments::step(char c, std::string& json) {
  if (std::exchange(is_at_start_, false) && c == '\n') return false;
  held_ += c;
  if (state_ == State::value) {
    step_in_value(json);
  } else if (state_ == State::key) {
    if (c == '>') start_value(json);
  } else if (held_.ends_with(kValueOpening)) {
    held_.clear();
    state_ = State::key;
  } else if (held_.ends_with(kFunctionClosing) || held_.ends_with(kCallClosing)) {
    json += '}';
    return true;
  }
  return false;
}

void XmlArguments::start_value(std::string& json) {
  held_.pop_back();
  const std::string key = std::exchange(held_, {});
  kind_ = kinds_ != nullptr && kinds_->contains(key) ? kinds_->at(key) : ValueKind::json;
  json += (std::exchange(is_first_key_, false) ? "" : ", ") + dump_json(key) + ": ";
  if (kind_ == ValueKind::text) json += '"';
  state_ = State::value;
  is_at_start_ = true;
}

// Text is streamed, but for what may be the line break and tag that end it.
void XmlArguments::step_in_value(std::string& json) {
  std::string_view value = held_;
  if (!value.ends_with(kValueClosing)) {
    if (kind_ != ValueKind::text) return;
    while (!kValueClosing.starts_with(value.substr(value.starts_with('\n') ? 1 : 0)))
      value.remove_prefix(1);
    append_escaped(std::string_view(held_).substr(0, held_.size() - value.size()), json);
    held_.erase(0, held_.size() - value.size());
    return;
  }
  value.remove_suffix(kValueClosing.size());
  const bool ends_line = value.ends_with('\n');
  if (is_enforced_ && kind_ == ValueKind::json && !ends_line) return;  // the tag is in a string
  if (ends_line) value.remove_suffix(1);
  if (kind_ == ValueKind::text) {
    append_escaped(value, json);
    json += '"';
  } else if (is_enforced_ && kind_ == ValueKind::json) {
    json += value;
  } else {
    const std::optional<std::string> parsed = as_json(value);
    json += parsed && (kind_ == ValueKind::json || parsed == "null") ? *parsed : dump_json(value);
  }
  held_.clear();
  state_ = State::between;
}

}  // namespace sfi
