// Reading JSON that users wrote: every failure is an InputError that names the field.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sfi {

using Json = nlohmann::json;

struct JsonLimits {
  int64_t max_depth = 64;
  int64_t max_values = 16'000'000;
};

// The JSON library's error message, without its error code and without the input that it quotes.
std::string describe_parse_error(const std::exception& error);

// `source` names the text in messages, such as "config.json" or "the request body".
Json parse_json(std::string_view text, const std::string& source, const JsonLimits& limits = {});

Json read_json_file(const std::filesystem::path& path);

// Compact text. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

// A view of a value, with the path to it. The document must outlive it.
class JsonField {
 public:
  // Messages start with `source` unless it is empty.
  JsonField(const Json& value, std::string source, std::string path = {});

  // A view of an edited copy of this value, whose messages name the same place.
  JsonField with(const Json& value) const { return {value, source_, path_}; }

  const Json& raw() const { return *value_; }
  const std::string& path() const { return path_; }
  bool is_string() const;
  bool is_array() const;

  // A member of an object. A null counts as absent.
  std::optional<JsonField> find(const std::string& key) const;
  JsonField at(const std::string& key) const;
  std::vector<std::string> keys() const;
  // The length of an array. Refuses any other value.
  size_t size() const;
  JsonField element(size_t index) const;  // below size()
  std::vector<JsonField> elements() const;

  bool boolean() const;
  const std::string& string() const;
  int64_t integer(int64_t min, int64_t max) const;
  double number(double min, double max) const;
  // An array of integers, read without the cost of a view for each.
  std::vector<int32_t> integers(int32_t min, int32_t max) const;

  bool boolean_or(const std::string& key, bool fallback) const;
  std::string string_or(const std::string& key, const std::string& fallback) const;
  int64_t integer_or(const std::string& key, int64_t fallback, int64_t min, int64_t max) const;
  double number_or(const std::string& key, double fallback, double min, double max) const;

  // Throws "SOURCE: 'PATH' PROBLEM".
  [[noreturn]] void reject(const std::string& problem) const;
  // Throws "SOURCE: 'PATH' must be WANTED, not VALUE".
  [[noreturn]] void reject_as_not(const std::string& wanted) const;

 private:
  JsonField member(const Json& value, const std::string& key) const;

  const Json* value_;
  std::string source_;
  std::string path_;
};

}  // namespace sfi
