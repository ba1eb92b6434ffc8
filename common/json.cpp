#include "common/json.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/files.h"
#include "common/sizes.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr int64_t kMaxFileBytes = 256 * kMiB;

// Runs before the parser, so that a refusal costs no memory.
void check_limits(std::string_view text, const std::string& source, const JsonLimits& limits) {
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
      continue;
    }
    in_string = c == '"';
    const bool opens = c == '[' || c == '{';
    depth += int{opens} - int{c == ']' || c == '}'};
    values += int{opens || c == ','};
    if (depth > limits.max_depth) {
      refuse("{} nests deeper than the limit of {} levels", source, limits.max_depth);
    }
    if (values > limits.max_values) {
      refuse("{} holds more than the limit of {} JSON values", source, limits.max_values);
    }
  }
}

std::string describe(const Json& value) {
  if (value.is_structured()) return std::string("an ") + value.type_name();
  if (value.is_string()) return '"' + excerpt(value.get_ref<const std::string&>()) + '"';
  return value.dump();
}

std::optional<int64_t> integer_within(const Json& value, int64_t min, int64_t max) {
  if (value.is_number_float()) {  // some clients write 16 as 16.0
    const auto number = value.get<double>();
    if (std::abs(number) > 0x1p53 || number != std::floor(number)) return std::nullopt;
  } else if (!value.is_number_integer() ||
             (value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{INT64_MAX})) {
    return std::nullopt;
  }
  const auto number = value.get<int64_t>();
  if (number < min || number > max) return std::nullopt;
  return number;
}

}  // namespace

std::string describe_parse_error(const std::exception& error) {
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  return repair_utf8(reason.substr(0, std::min<size_t>(reason.find("; last read"), 200)));
}

Json parse_json(std::string_view text, const std::string& source, const JsonLimits& limits) {
  check_limits(text, source, limits);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse("{} is not valid JSON: {}", source, describe_parse_error(error));
  }
}

Json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMaxFileBytes);
  if (text.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer: run `git lfs pull` in its folder", path.string());
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{} is saved as UTF-16: save it as UTF-8", path.string());
  }
  return parse_json(text, path.string());
}

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

JsonField::JsonField(const Json& value, std::string source, std::string path)
    : value_(&value), source_(std::move(source)), path_(std::move(path)) {}

bool JsonField::is_string() const { return value_->is_string(); }

bool JsonField::is_array() const { return value_->is_array(); }

JsonField JsonField::member(const Json& value, const std::string& key) const {
  return {value, source_, (path_.empty() ? "" : path_ + ".") + excerpt(key)};
}

JsonField JsonField::element(size_t index) const {
  return {(*value_)[index], source_, fmt::format("{}[{}]", path_, index)};
}

std::optional<JsonField> JsonField::find(const std::string& key) const {
  if (!value_->is_object()) reject_as_not("an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return member(*found, key);
}

JsonField JsonField::at(const std::string& key) const {
  if (std::optional<JsonField> found = find(key)) return *std::move(found);
  member(*value_, key).reject("is required");
}

std::vector<std::string> JsonField::keys() const {
  if (!value_->is_object()) reject_as_not("an object");
  std::vector<std::string> names;
  for (const auto& item : value_->items()) {
    if (!item.value().is_null()) names.push_back(item.key());
  }
  return names;
}

size_t JsonField::size() const {
  if (!is_array()) reject_as_not("an array");
  return value_->size();
}

std::vector<JsonField> JsonField::elements() const {
  std::vector<JsonField> all;
  all.reserve(size());
  for (size_t i = 0; i < value_->size(); ++i) all.push_back(element(i));
  return all;
}

bool JsonField::boolean() const {
  if (!value_->is_boolean()) reject_as_not("true or false");
  return value_->get<bool>();
}

const std::string& JsonField::string() const {
  if (!is_string()) reject_as_not("a string");
  return value_->get_ref<const std::string&>();
}

int64_t JsonField::integer(int64_t min, int64_t max) const {
  if (const std::optional<int64_t> found = integer_within(*value_, min, max)) return *found;
  reject_as_not(max == INT64_MAX ? fmt::format("an integer of at least {}", min)
                                 : fmt::format("an integer from {} to {}", min, max));
}

double JsonField::number(double min, double max) const {
  if (!value_->is_number() || value_->get<double>() < min || value_->get<double>() > max) {
    reject_as_not(fmt::format("a number from {} to {}", min, max));
  }
  return value_->get<double>();
}

std::vector<int32_t> JsonField::integers(int32_t min, int32_t max) const {
  if (!is_array()) reject_as_not("an array of integers");
  std::vector<int32_t> all(value_->size());
  for (size_t i = 0; i < all.size(); ++i) {
    const std::optional<int64_t> found = integer_within((*value_)[i], min, max);
    all[i] = static_cast<int32_t>(found ? *found : element(i).integer(min, max));
  }
  return all;
}

bool JsonField::boolean_or(const std::string& key, bool fallback) const {
  const std::optional<JsonField> found = find(key);
  return found ? found->boolean() : fallback;
}

std::string JsonField::string_or(const std::string& key, const std::string& fallback) const {
  const std::optional<JsonField> found = find(key);
  return found ? found->string() : fallback;
}

int64_t JsonField::integer_or(const std::string& key, int64_t fallback, int64_t min,
                              int64_t max) const {
  const std::optional<JsonField> found = find(key);
  return found ? found->integer(min, max) : fallback;
}

double JsonField::number_or(const std::string& key, double fallback, double min, double max) const {
  const std::optional<JsonField> found = find(key);
  return found ? found->number(min, max) : fallback;
}

void JsonField::reject(const std::string& problem) const {
  const std::string subject = path_.empty() ? "the JSON" : "'" + path_ + "'";
  throw InputError((source_.empty() ? "" : source_ + ": ") + subject + " " + problem, path_);
}

void JsonField::reject_as_not(const std::string& wanted) const {
  reject("must be " + wanted + ", not " + describe(*value_));
}

}  // namespace sfi
