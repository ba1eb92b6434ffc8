// The filters, tests, methods and functions that templates call, and how they get their arguments.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "text/jinja/object.h"

namespace sfi::jinja {

class Call;

struct Builtin {
  std::string_view name;
  std::string_view parameters;  // their names, with spaces between; or "*" for any arguments
  Value (*run)(const Call&);
};

class Call {
 public:
  // `self` is a method's owner, or the input of a filter or test. Refuses unknown arguments.
  Call(const Builtin& builtin, const Value& self, const Arguments& arguments, Budget& budget);

  const Value& self() const { return self_; }
  const Arguments& arguments() const { return arguments_; }
  Budget& budget() const { return budget_; }
  // `self` as a string, converted if need be.
  Text text() const;

  // Null if the argument is not given.
  const Value* find(std::string_view parameter) const;
  const Value& at(std::string_view parameter) const;
  Value or_none(std::string_view parameter) const;
  bool flag(std::string_view parameter) const;
  int64_t integer_or(std::string_view parameter, int64_t fallback) const;
  Text text_or(std::string_view parameter, std::string_view fallback) const;

 private:
  const Builtin& builtin_;
  const Value& self_;
  const Arguments& arguments_;
  Budget& budget_;
};

Value invoke(const Builtin& builtin, const Value& self, const Arguments& arguments, Budget& budget);

// A function value that invokes `builtin` on `self`.
Value bind(const Builtin& builtin, const Value& self, Budget& budget);

// Each gives null if there is none of that name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_global(std::string_view name);
const Builtin* find_method(const Value& self, std::string_view name);

// Whether it names a method that changes `self`, which the sandbox of transformers forbids.
bool is_mutator(const Value& self, std::string_view name);

// Whether any value has such a method.
bool is_method_name(std::string_view name);

// The tables, each in the file of its name.
std::span<const Builtin> text_filters();
std::span<const Builtin> list_filters();
std::span<const Builtin> value_filters();
std::span<const Builtin> value_tests();
std::span<const Builtin> text_methods();
std::span<const Builtin> globals();
// In container_methods.cpp.
std::span<const Builtin> list_methods();
std::span<const Builtin> dict_methods();

}  // namespace sfi::jinja
