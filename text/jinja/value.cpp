#include "text/jinja/value.h"

#include <array>

#include "common/error.h"
#include "text/jinja/dict.h"
#include "text/jinja/object.h"
#include "text/jinja/print.h"

namespace sfi::jinja {

Value::Value(Dict value) : data_(std::make_shared<Dict>(std::move(value))) {}

Value Value::text(std::string bytes) { return Value(Text(std::move(bytes), false)); }

Value Value::quoted(std::string bytes) { return Value(Text(std::move(bytes), true)); }

Value Value::list(std::vector<Value> elements) { return Value(List(std::move(elements))); }

Value Value::dict(Items items) {
  Dict::Entries entries;
  entries.reserve(items.size());
  for (auto& [key, value] : items) entries.emplace_back(quoted(std::move(key)), std::move(value));
  return Value(Dict(std::move(entries)));
}

Value Value::member(std::string_view key) const {
  const Value* found = is<Dict>() ? get<Dict>()->find(key) : nullptr;
  return found == nullptr ? Value() : *found;
}

Value Value::element(size_t index) const {
  const List* list = get<List>();
  return list != nullptr && index < list->size() ? (*list)[index] : Value();
}

Value::Items Value::items() const {
  Items all;
  if (const Dict* dict = get<Dict>()) {
    Budget budget({});
    for (const auto& [key, value] : dict->entries()) {
      all.emplace_back(to_text(key, budget).view(), value);
    }
  }
  return all;
}

bool Value::is_list_of_type(List::Type type) const {
  return is<List>() && get<List>()->type() == type;
}

bool Value::truthy() const {
  if (is_number()) return as_number() != 0;
  if (const Text* text = get<Text>()) return !text->empty();
  if (const List* list = get<List>())
    return !list->empty() || list->type() == List::Type::generator;
  if (const Dict* dict = get<Dict>()) return !dict->entries().empty();
  return is<Object>();
}

int Value::depth() const {
  if (const List* list = get<List>()) return list->depth();
  if (const Dict* dict = get<Dict>()) return dict->depth();
  return is<Object>() ? get<Object>()->depth() : 0;
}

std::string_view Value::type_name() const {
  constexpr std::array kLists = {"list",      "tuple",       "range",     "generator",
                                 "dict_keys", "dict_values", "dict_items"};
  constexpr std::array kOthers = {"undefined", "None", "bool", "int", "float", "str", "", "dict"};
  if (const List* list = get<List>()) return kLists[static_cast<size_t>(list->type())];
  return is<Object>() ? get<Object>()->type_name() : kOthers[data_.index()];
}

int64_t Value::as_integer() const {
  if (const bool* flag = get<bool>()) return int64_t{*flag};
  if (!is<int64_t>()) reject_as_not("an integer");
  return *get<int64_t>();
}

double Value::as_number() const {
  if (!is_number()) reject_as_not("a number");
  return is<double>() ? *get<double>() : static_cast<double>(as_integer());
}

const Text& Value::as_text() const {
  if (!is<Text>()) reject_as_not("a string");
  return *get<Text>();
}

void Value::reject_as_not(std::string_view wanted) const {
  if (const Undefined* missing = get<Undefined>(); missing != nullptr && !missing->name.empty()) {
    refuse("'{}' is undefined", missing->name);
  }
  refuse("expected {}, not {}", wanted, type_name());
}

int depth_around(int depth) {
  if (depth >= kMaxValueDepth) {
    refuse("a value nests deeper than the depth limit of {} levels", kMaxValueDepth);
  }
  return depth + 1;
}

}  // namespace sfi::jinja
