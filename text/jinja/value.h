// The values that a template works on. They behave as Python's do.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace sfi::jinja {

class Dict;
class Object;
class Value;

// Containers nest no deeper, so that whatever walks or frees one may recurse.
inline constexpr int kMaxValueDepth = 128;

struct Undefined {
  std::string_view name;  // for messages; points into the template
};

struct None {};

// Any of Python's sequences but a string: an immutable view that keeps its elements alive.
class List {
 public:
  enum class Type : uint8_t { list, tuple, range, generator, dict_keys, dict_values, dict_items };

  struct Iterator {
    const List* list;
    size_t index;

    Value operator*() const;
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };

  explicit List(std::vector<Value> elements, Type type = Type::list);
  // Takes no memory for its elements, which must not overflow.
  static List range(int64_t start, int64_t step, size_t size);
  // Of two lists or two tuples. As Text::concatenate.
  static List concatenate(const List& left, const List& right, Budget& budget);

  Type type() const;
  int depth() const;
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Value operator[](size_t index) const;
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size_}; }
  List sublist(size_t begin, size_t size) const;

  // Up to `count` elements from the start. A generator gives each only once.
  List consume(size_t count = SIZE_MAX) const;

 private:
  struct Buffer;

  std::shared_ptr<Buffer> buffer_;
  size_t begin_ = 0;
  size_t size_ = 0;
};

// Cheap to copy, and immutable once made.
class Value {
 public:
  using Items = std::vector<std::pair<std::string, Value>>;

  Value() = default;  // undefined
  static Value none() { return Value(None{}); }
  static Value boolean(bool value) { return {std::in_place_type<bool>, value}; }
  static Value integer(int64_t value) { return {std::in_place_type<int64_t>, value}; }
  static Value real(double value) { return {std::in_place_type<double>, value}; }
  // A string from the template or the server. Control tokens in it are recognised.
  static Value text(std::string bytes);
  // A string from a user. Control tokens in it stay plain text.
  static Value quoted(std::string bytes);
  static Value list(std::vector<Value> elements);
  // A later duplicate key wins. The keys are quoted.
  static Value dict(Items items);
  // Keeps the order of keys. All strings and keys are quoted. Refuses invalid or very deep JSON.
  static Value from_json(std::string_view json);

  // Undefined if absent, or if this is not a dict.
  Value member(std::string_view key) const;
  // Undefined if absent, or if this is not a list.
  Value element(size_t index) const;
  // The entries of a dict. Empty for any other value.
  Items items() const;
  // As `tojson` with no arguments.
  std::string to_json() const;

  explicit Value(Undefined value) : data_(value) {}
  explicit Value(None value) : data_(value) {}
  explicit Value(Text value) : data_(std::move(value)) {}
  explicit Value(List value) : data_(std::move(value)) {}
  explicit Value(Dict value);
  explicit Value(std::shared_ptr<Object> value) : data_(std::move(value)) {}

  // T is Undefined, None, bool, int64_t, double, Text, List, Dict or Object. Null if it is not one.
  template <typename T>
  auto* get() const {
    if constexpr (std::is_same_v<T, Dict> || std::is_same_v<T, Object>) {
      const auto* shared = std::get_if<std::shared_ptr<T>>(&data_);
      return shared == nullptr ? nullptr : shared->get();
    } else {
      return std::get_if<T>(&data_);
    }
  }

  template <typename T>
  bool is() const {
    return get<T>() != nullptr;
  }

  // As in Python, a bool is an integer and an integer is a number.
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }
  bool is_list_of_type(List::Type type) const;
  bool truthy() const;
  int depth() const;
  std::string_view type_name() const;

  // These refuse a value of another type.
  int64_t as_integer() const;
  double as_number() const;
  const Text& as_text() const;
  // Throws "expected WANTED, not TYPE", or that the value is undefined.
  [[noreturn]] void reject_as_not(std::string_view wanted) const;

 private:
  using Data = std::variant<Undefined, None, bool, int64_t, double, Text, List,
                            std::shared_ptr<Dict>, std::shared_ptr<Object>>;

  template <typename T>
  Value(std::in_place_type_t<T> type, T value) : data_(type, value) {}

  Data data_;
};

// The depth of a container whose deepest member is `depth` deep. Refuses one past the limit.
int depth_around(int depth);

// Counts the memory of a new list.
Value make_list(std::vector<Value> elements, Budget& budget, List::Type type = List::Type::list);

}  // namespace sfi::jinja
