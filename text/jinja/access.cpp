#include "text/jinja/access.h"

#include <algorithm>

#include "common/error.h"
#include "text/jinja/builtin.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

struct Picks {
  int64_t first, count;
};

Picks picks_of(const Slice& slice, int64_t size) {
  const bool forward = slice.step > 0;
  const int64_t low = forward ? 0 : -1;
  const int64_t high = size + low;
  const auto place = [&](std::optional<int64_t> index, int64_t fallback) {
    return index ? std::clamp(*index < 0 ? *index + size : *index, low, high) : fallback;
  };
  const int64_t first = place(slice.start, forward ? low : high);
  const int64_t span = place(slice.stop, forward ? high : low) - first;
  if (forward ? span <= 0 : span >= 0) return {0, 0};
  return {first, (span - (forward ? 1 : -1)) / slice.step + 1};
}

List characters(const Text& text, Budget& budget) {
  budget.allocate(count_chars(text.view()), sizeof(Value));
  std::vector<Value> all;
  for (size_t at = 0; at < text.size();) {
    const size_t size = first_char(text.view().substr(at)).size;
    all.emplace_back(text.substr(at, size));
    at += size;
  }
  return List(std::move(all));
}

Text slice_text(const Text& text, const Slice& slice, Budget& budget) {
  if (slice.step == 1) {
    const size_t begin = slice.start ? char_offset(text.view(), *slice.start, budget) : 0;
    const size_t end = slice.stop ? char_offset(text.view(), *slice.stop, budget) : text.size();
    return text.substr(begin, std::max(begin, end) - begin);
  }
  const List all = characters(text, budget);
  const Picks picks = picks_of(slice, std::ssize(all));
  TextBuilder out(budget);
  for (int64_t i = 0; i < picks.count; ++i) out.append(all[picks.first + i * slice.step].as_text());
  return out.finish(text.is_markup());
}

Value character_at(const Text& text, int64_t index, Budget& budget) {
  if (index < 0) {
    const size_t end = index == -1 ? text.size() : char_offset(text.view(), index + 1, budget);
    if (end == 0) return {};
    const size_t size = last_char(text.view().substr(0, end)).size;
    return Value(text.substr(end - size, size));
  }
  const size_t begin = char_offset(text.view(), index, budget);
  if (begin == text.size()) return {};
  return Value(text.substr(begin, first_char(text.view().substr(begin)).size));
}

}  // namespace

std::optional<Value> own_attribute(const Value& value, std::string_view name, Budget& budget) {
  if (value.is<Undefined>()) value.reject_as_not("a value with attributes");
  if (Object* object = value.get<Object>()) {
    Value found = object->attribute(name);
    return found.is<Undefined>() ? std::nullopt : std::optional(std::move(found));
  }
  if (const Builtin* method = find_method(value, name)) return bind(*method, value, budget);
  if (is_mutator(value, name)) return Value();
  if (value.is_list_of_type(List::Type::tuple) && (name == "grouper" || name == "list")) {
    return value.element(size_t{name == "list"});  // of a pair from `groupby`
  }
  return std::nullopt;
}

Value get_attribute(const Value& value, std::string_view name, Budget& budget) {
  if (std::optional<Value> found = own_attribute(value, name, budget)) return *std::move(found);
  return value.member(name);
}

Value get_item(const Value& value, const Value& key, Budget& budget) {
  if (value.is<Undefined>()) value.reject_as_not("a value with items");
  if (const Dict* dict = value.get<Dict>()) {
    if (key.is<Dict>() || key.is<List>()) return {};
    if (const Value* found = look_up(*dict, key, budget)) return *found;
  } else if (key.is_integer()) {
    const int64_t index = key.as_integer();
    if (const Text* text = value.get<Text>()) return character_at(*text, index, budget);
    if (!is_indexed(value)) return {};
    return value.element(index < 0 ? index + std::ssize(*value.get<List>()) : index);
  }
  if (!key.is<Text>()) return {};
  budget.scan(key.as_text().size());
  return own_attribute(value, key.as_text().view(), budget).value_or(Value());
}

const Value* look_up(const Dict& dict, const Value& key, Budget& budget) {
  if (key.is<Dict>() || key.is_list_of_type(List::Type::list)) key.reject_as_not("a key");
  if (const Text* text = key.get<Text>()) budget.scan(text->size());
  return dict.find(key);
}

Value get_slice(const Value& value, const Slice& slice, Budget& budget) {
  if (slice.step == 0) refuse("the step of a slice cannot be zero");
  if (const Text* text = value.get<Text>()) return Value(slice_text(*text, slice, budget));
  if (!is_indexed(value)) value.reject_as_not("a string or list to slice");
  const List& list = *value.get<List>();
  const Picks picks = picks_of(slice, std::ssize(list));
  if (slice.step == 1) return Value(list.sublist(picks.first, picks.count));
  budget.allocate(picks.count, sizeof(Value));
  std::vector<Value> picked;
  picked.reserve(picks.count);
  for (int64_t i = 0; i < picks.count; ++i) picked.push_back(list[picks.first + i * slice.step]);
  const bool is_tuple = list.type() == List::Type::tuple;
  return Value(List(std::move(picked), is_tuple ? List::Type::tuple : List::Type::list));
}

std::optional<int64_t> slice_bound(const Value& value) {
  return value.is<None>() ? std::nullopt : std::optional(value.as_integer());
}

List elements_of(const Value& value, Budget& budget) {
  if (const List* list = value.get<List>()) return list->consume();
  if (const Text* text = value.get<Text>()) return characters(*text, budget);
  if (const Dict* dict = value.get<Dict>()) {
    return *dict_view(*dict, List::Type::dict_keys, budget).get<List>();
  }
  if (!value.is<Undefined>()) value.reject_as_not("something to iterate over");
  return List({});
}

std::vector<Value> collect(const Value& value, Budget& budget) {
  const List list = elements_of(value, budget);
  budget.allocate(list.size(), sizeof(Value));
  budget.step(list.size());
  std::vector<Value> all;
  all.reserve(list.size());
  for (const Value& element : list) all.push_back(element);
  return all;
}

Value dict_view(const Dict& dict, List::Type type, Budget& budget) {
  std::vector<Value> all;
  all.reserve(dict.entries().size());
  for (const auto& [key, value] : dict.entries()) {
    if (type == List::Type::dict_items) {
      all.push_back(make_list({key, value}, budget, List::Type::tuple));
    } else {
      all.push_back(type == List::Type::dict_keys ? key : value);
    }
  }
  return make_list(std::move(all), budget, type);
}

int64_t length_of(const Value& value, Budget& budget) {
  if (const Text* text = value.get<Text>()) {
    budget.scan(text->size());
    return count_chars(text->view());
  }
  if (const Dict* dict = value.get<Dict>()) return std::ssize(dict->entries());
  if (value.is<Undefined>()) return 0;
  if (!value.is<List>() || value.is_list_of_type(List::Type::generator)) {
    value.reject_as_not("a value with a length");
  }
  return std::ssize(*value.get<List>());
}

bool is_indexed(const Value& value) {
  return value.is<List>() && value.get<List>()->type() <= List::Type::range;
}

}  // namespace sfi::jinja
