// Python's comparisons and arithmetic. Integers have 64 bits, and overflow is refused.
#pragma once

#include <cstdint>
#include <vector>

#include "text/jinja/value.h"

namespace sfi::jinja {

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  join,  // ~
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

// For `add` to `join`.
Value calculate(Operator op, const Value& left, const Value& right, Budget& budget);

// For `equal` to `not_in`.
bool compare(Operator op, const Value& left, const Value& right, Budget& budget);

// The indexes of `keys` in a stable sort.
std::vector<size_t> sorted_order(const std::vector<Value>& keys, bool reverse, Budget& budget);

}  // namespace sfi::jinja
