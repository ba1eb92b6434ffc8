// The values that are not data: functions, macros, namespaces and `loop`.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/dict.h"
#include "text/jinja/value.h"

namespace sfi::jinja {

struct Arguments {
  std::vector<Value> positional;
  Dict::Entries named;  // by strings
};

class Object {
 public:
  // `depth` is greater than that of any value that the object keeps alive.
  explicit Object(int depth = 0) : depth_(depth) {}
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  int depth() const { return depth_; }
  virtual std::string_view type_name() const = 0;
  // Undefined if absent.
  virtual Value attribute(std::string_view /*name*/) { return {}; }
  virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);
  virtual void print(TextBuilder& out) const;

 private:
  int depth_;
};

using FunctionBody = std::function<Value(const Arguments&)>;

// `held_depth` is that of the deepest value that `body` keeps alive.
Value make_function(FunctionBody body, Budget& budget, int held_depth = 0);

// The one mutable container. It can hold itself, so whoever makes one keeps it to the end of the
// rendering, and then clears it.
class Namespace final : public Object {
 public:
  std::string_view type_name() const override { return "Namespace"; }
  Value attribute(std::string_view name) override;
  void print(TextBuilder& out) const override;

  void set(const Text& name, Value value, Budget& budget);
  void clear();

 private:
  Dict::Entries members_;
  std::map<std::string_view, size_t> places_;
};

// An integer of more than 64 bits, from JSON. It can only be printed.
class LongInteger final : public Object {
 public:
  explicit LongInteger(std::string digits) : digits_(std::move(digits)) {}

  std::string_view type_name() const override { return "an int of over 64 bits"; }
  void print(TextBuilder& out) const override { out.append(digits_); }

 private:
  std::string digits_;
};

// Null unless `value` is an object of that class.
template <typename T>
T* object_as(const Value& value) {
  return dynamic_cast<T*>(value.get<Object>());
}

}  // namespace sfi::jinja
