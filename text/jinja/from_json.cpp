#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "text/jinja/object.h"

namespace sfi::jinja {
namespace {

constexpr JsonLimits kLimits;

// Builds values from the parser's events, since its own documents sort their keys.
class Reader {
 public:
  Value result() const { return open_.front().front(); }

  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(int64_t value) { return add(Value::integer(value)); }

  bool number_unsigned(uint64_t value) {
    if (value <= INT64_MAX) return number_integer(static_cast<int64_t>(value));
    return add(Value(std::make_shared<LongInteger>(std::to_string(value))));
  }

  bool number_float(double value, const std::string& spelling) {
    if (spelling.find_first_not_of("-0123456789") != std::string::npos) {
      return add(Value::real(value));
    }
    return add(Value(std::make_shared<LongInteger>(spelling)));
  }

  bool string(std::string& value) { return add(Value::quoted(std::move(value))); }
  bool key(std::string& value) { return string(value); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t size) { return start_array(size); }

  bool start_array(size_t /*size*/) {
    if (std::ssize(open_) > kLimits.max_depth) {
      refuse("the JSON nests deeper than the limit of {} levels", kLimits.max_depth);
    }
    open_.emplace_back();
    return true;
  }

  bool end_array() { return add(Value::list(close())); }

  bool end_object() {
    std::vector<Value> members = close();
    Dict::Entries entries;
    entries.reserve(members.size() / 2);
    for (size_t i = 0; i < members.size(); i += 2) {
      entries.emplace_back(std::move(members[i]), std::move(members[i + 1]));
    }
    return add(Value(Dict(std::move(entries))));
  }

  static bool parse_error(size_t /*position*/, const std::string& /*token*/,
                          const Json::exception& error) {
    refuse("the text is not valid JSON: {}", describe_parse_error(error));
  }

 private:
  bool add(Value value) {
    if (++num_values_ > kLimits.max_values) {
      refuse("the JSON holds more than the limit of {} values", kLimits.max_values);
    }
    open_.back().push_back(std::move(value));
    return true;
  }

  std::vector<Value> close() {
    std::vector<Value> members = std::move(open_.back());
    open_.pop_back();
    return members;
  }

  std::vector<std::vector<Value>> open_{1};  // the result, then each unfinished container
  int64_t num_values_ = 0;
};

}  // namespace

Value Value::from_json(std::string_view json) {
  Reader reader;
  Json::sax_parse(json, &reader);
  return reader.result();
}

}  // namespace sfi::jinja
