// Reaching into values: attributes, subscripts, slices and iteration.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "text/jinja/dict.h"
#include "text/jinja/value.h"

namespace sfi::jinja {

// `value.name`: a method, else an item. Refuses an undefined `value`.
Value get_attribute(const Value& value, std::string_view name, Budget& budget);

// `value[key]`: an item, else a method. Refuses an undefined `value`.
Value get_item(const Value& value, const Value& key, Budget& budget);

// A method or an object's attribute, never an item. Empty if there is none.
std::optional<Value> own_attribute(const Value& value, std::string_view name, Budget& budget);

const Value* look_up(const Dict& dict, const Value& key, Budget& budget);

struct Slice {
  std::optional<int64_t> start, stop;
  int64_t step = 1;
};

Value get_slice(const Value& value, const Slice& slice, Budget& budget);

// Empty for None.
std::optional<int64_t> slice_bound(const Value& value);

// What a loop over `value` visits. The caller counts the steps: a range may be of any size.
List elements_of(const Value& value, Budget& budget);

// The same, copied and counted.
std::vector<Value> collect(const Value& value, Budget& budget);

// `type` is dict_keys, dict_values or dict_items.
Value dict_view(const Dict& dict, List::Type type, Budget& budget);

int64_t length_of(const Value& value, Budget& budget);

// Whether it is a list, tuple or range.
bool is_indexed(const Value& value);

}  // namespace sfi::jinja
