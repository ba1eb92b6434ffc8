// The arguments of a tool call in XML, where each value is plain text between two tags.
#pragma once

#include "text/output_format.h"

namespace sfi {

// How to read each parameter of a tool with this schema. A grammar can enforce a pattern, format or
// length only on a JSON string, so if `is_enforced`, such a value is written as JSON.
ValueKinds value_kinds_of(const Json& schema, bool is_enforced);

// Turns what follows a function's opening tag into a JSON object, less its opening brace.
class XmlArguments {
 public:
  // `format` must outlive it.
  XmlArguments(const OutputFormat& format, const std::string& tool);

  // Appends to `json`. Returns whether the function has ended.
  bool step(char c, std::string& json);

 private:
  enum class State : uint8_t { between, key, value };

  void start_value(std::string& json);
  void step_in_value(std::string& json);

  const ValueKinds* kinds_ = nullptr;
  bool is_enforced_;
  State state_ = State::between;
  ValueKind kind_ = ValueKind::json;
  std::string held_;
  bool is_first_key_ = true, is_at_start_ = false;
};

}  // namespace sfi
