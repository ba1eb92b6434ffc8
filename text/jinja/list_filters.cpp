// The filters on sequences. Those that are generators in Jinja run at once here, but their results
// behave as generators: always true, without a length, and good for one pass.
#include <algorithm>
#include <charconv>

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace sfi::jinja {
namespace {

Value generator(std::vector<Value> elements, const Call& call) {
  return make_list(std::move(elements), call.budget(), List::Type::generator);
}

std::vector<Value> input(const Call& call) { return collect(call.self(), call.budget()); }

// Follows a path such as "function.name" or "0". None is the value itself.
Value follow(Value value, const Value& path, Budget& budget,
             const Value& fallback = Value::none()) {
  if (path.is<None>()) return value;
  const auto enter = [&](const Value& key) {
    value = get_item(value, key, budget);
    if (value.is<Undefined>() && !fallback.is<None>()) value = fallback;
  };
  if (!path.is<Text>()) {
    enter(path);
    return value;
  }
  for (Text rest = path.as_text();;) {
    const Text name = rest.substr(0, rest.view().find('.'));
    uint32_t index = 0;
    const auto [stop, error] = std::from_chars(name.view().begin(), name.view().end(), index);
    budget.scan(name.size());
    enter(error == std::errc() && stop == name.view().end() ? Value::integer(index) : Value(name));
    if (name.size() == rest.size()) return value;
    rest = rest.substr(name.size() + 1);
  }
}

Value fold_case(const Value& key, const Call& call) {
  if (!key.is<Text>() || call.flag("case_sensitive")) return key;
  return Value(change_case(key.as_text(), Casing::lower, call.budget()));
}

std::vector<Value> keys_of(const std::vector<Value>& elements, const Value& path,
                           const Call& call) {
  std::vector<Value> keys;
  keys.reserve(elements.size());
  for (const Value& element : elements) {
    keys.push_back(fold_case(follow(element, path, call.budget(), call.or_none("default")), call));
  }
  return keys;
}

Value sorted_by(const std::vector<Value>& elements, const std::vector<Value>& keys,
                const Call& call) {
  std::vector<Value> sorted;
  for (const size_t i : sorted_order(keys, call.flag("reverse"), call.budget())) {
    sorted.push_back(elements[i]);
  }
  return make_list(std::move(sorted), call.budget());
}

Value sort(const Call& call) {
  const std::vector<Value> elements = input(call);
  std::vector<Value> paths = {call.or_none("attribute")};
  if (paths[0].is<Text>()) {
    paths = split(paths[0].as_text(), Value::text(","), -1, Side::left, call.budget());
  }
  std::vector<Value> keys;
  for (const Value& element : elements) {
    std::vector<Value> parts;
    parts.reserve(paths.size());
    for (const Value& path : paths) {
      parts.push_back(fold_case(follow(element, path, call.budget()), call));
    }
    keys.push_back(make_list(std::move(parts), call.budget()));
  }
  return sorted_by(elements, keys, call);
}

std::vector<Value> pairs_of(const Call& call) {
  if (!call.self().is<Dict>()) call.self().reject_as_not("a dict");
  return collect(dict_view(*call.self().get<Dict>(), List::Type::dict_items, call.budget()),
                 call.budget());
}

Value items(const Call& call) {
  return generator(call.self().is<Undefined>() ? std::vector<Value>() : pairs_of(call), call);
}

Value dictsort(const Call& call) {
  const Text by = call.text_or("by", "key");
  if (by.view() != "key" && by.view() != "value") refuse("'dictsort' sorts by key or by value");
  const std::vector<Value> pairs = pairs_of(call);
  return sorted_by(pairs, keys_of(pairs, Value::integer(int{by.view() == "value"}), call), call);
}

Value groupby(const Call& call) {
  Budget& budget = call.budget();
  const std::vector<Value> elements = input(call);
  const std::vector<Value> keys = keys_of(elements, call.at("attribute"), call);
  const std::vector<size_t> order = sorted_order(keys, false, budget);
  std::vector<Value> groups;
  for (size_t i = 0; i < order.size();) {
    const Value& key = keys[order[i]];
    std::vector<Value> members = {elements[order[i]]};
    for (++i; i < order.size() && compare(Operator::equal, key, keys[order[i]], budget); ++i) {
      members.push_back(elements[order[i]]);
    }
    const Value name = follow(members[0], call.at("attribute"), budget, call.or_none("default"));
    groups.push_back(make_list({name, make_list(members, budget)}, budget, List::Type::tuple));
  }
  return make_list(std::move(groups), budget);
}

Value unique(const Call& call) {
  const std::vector<Value> elements = input(call);
  const std::vector<Value> keys = keys_of(elements, call.or_none("attribute"), call);
  Dict::Entries places;  // backwards, so that the first of each key wins
  for (int64_t i = std::ssize(keys) - 1; i >= 0; --i) {
    places.emplace_back(keys[i], Value::integer(i));
  }
  const Value firsts = make_dict(std::move(places), call.budget());
  std::vector<Value> kept;
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    if (firsts.get<Dict>()->find(keys[i])->as_integer() == i) kept.push_back(elements[i]);
  }
  return generator(std::move(kept), call);
}

template <Operator Better>
Value extreme(const Call& call) {
  const std::vector<Value> elements = input(call);
  const std::vector<Value> keys = keys_of(elements, call.or_none("attribute"), call);
  size_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    if (compare(Better, keys[i], keys[best], call.budget())) best = i;
  }
  return elements.empty() ? Value() : elements[best];
}

Value sum(const Call& call) {
  Value total = call.find("start") == nullptr ? Value::integer(0) : call.at("start");
  for (const Value& element : input(call)) {
    const Value term = follow(element, call.or_none("attribute"), call.budget());
    total = calculate(Operator::add, total, term, call.budget());
  }
  return total;
}

Value join(const Call& call) {
  const Text between = call.text_or("d", "");
  const Value path = call.or_none("attribute");
  TextBuilder out(call.budget());
  Text separator;
  for (const Value& element : input(call)) {
    out.append(std::exchange(separator, between));
    out.append(to_text(follow(element, path, call.budget()), call.budget()));
  }
  return Value(out.finish());
}

Value list(const Call& call) {
  return call.self().is_list_of_type(List::Type::list) ? call.self() : Value::list(input(call));
}

Value first(const Call& call) {
  if (call.self().is<Text>()) return get_item(call.self(), Value::integer(0), call.budget());
  const List* given = call.self().get<List>();
  return Value(given != nullptr ? given->consume(1) : elements_of(call.self(), call.budget()))
      .element(0);
}

Value last(const Call& call) {
  if (call.self().is<Text>()) return get_item(call.self(), Value::integer(-1), call.budget());
  if (call.self().is_list_of_type(List::Type::generator)) call.self().reject_as_not("a sequence");
  const List all = elements_of(call.self(), call.budget());
  return all.empty() ? Value() : all[all.size() - 1];
}

Value reverse(const Call& call) {
  if (call.self().is<Text>()) return get_slice(call.self(), {{}, {}, -1}, call.budget());
  std::vector<Value> elements = input(call);
  std::ranges::reverse(elements);
  if (call.self().is_list_of_type(List::Type::generator)) return Value::list(std::move(elements));
  return generator(std::move(elements), call);
}

// `size` elements from `begin`, and then any `fill_with` up to `full_size`.
Value group_of(const List& all, size_t begin, size_t size, size_t full_size, const Call& call) {
  std::vector<Value> group = collect(Value(all.sublist(begin, size)), call.budget());
  if (const Value fill = call.or_none("fill_with"); !fill.is<None>()) {
    call.budget().allocate(full_size - size, sizeof(Value));
    group.resize(full_size, fill);
  }
  return make_list(std::move(group), call.budget());
}

size_t positive(const Call& call, std::string_view parameter) {
  const int64_t number = call.at(parameter).as_integer();
  if (number <= 0) refuse("'{}' must be positive", parameter);
  return number;
}

Value batch(const Call& call) {
  const List all(input(call));
  const size_t size = positive(call, "linecount");
  std::vector<Value> groups;
  for (size_t at = 0; at < all.size(); at += size) {
    groups.push_back(group_of(all, at, std::min(size, all.size() - at), size, call));
  }
  return generator(std::move(groups), call);
}

Value slice(const Call& call) {
  const List all(input(call));
  const size_t count = positive(call, "slices");
  std::vector<Value> groups;
  for (size_t i = 0, at = 0; i < count; ++i) {
    const size_t size = all.size() / count + size_t{i < all.size() % count};
    groups.push_back(group_of(all, at, size, all.size() / count + 1, call));
    at += size;
  }
  return generator(std::move(groups), call);
}

// The filter or test that the argument at `place` names, and the arguments after it.
std::pair<const Builtin*, Arguments> named_builtin(const Call& call, size_t place,
                                                   const Builtin* (*find)(std::string_view)) {
  const auto& [positional, named] = call.arguments();
  const std::string_view name = positional[place].as_text().view();
  const Builtin* found = find(name);
  if (found == nullptr) refuse("the filter or test '{}' is not supported", excerpt(name));
  return {found, {{positional.begin() + std::ptrdiff_t(place) + 1, positional.end()}, named}};
}

Value map(const Call& call) {
  if (!call.self().truthy()) return generator({}, call);
  std::vector<Value> elements = input(call);
  if (call.arguments().positional.empty()) {
    for (Value& element : elements) {
      element = follow(element, call.at("attribute"), call.budget(), call.or_none("default"));
    }
  } else {
    const auto [filter, arguments] = named_builtin(call, 0, find_filter);
    for (Value& element : elements) element = invoke(*filter, element, arguments, call.budget());
  }
  return generator(std::move(elements), call);
}

template <bool Keeps, bool ByAttribute>
Value select(const Call& call) {
  if (!call.self().truthy()) return generator({}, call);
  const std::vector<Value>& given = call.arguments().positional;
  if (ByAttribute && given.empty()) refuse("the name of an attribute is missing");
  const Value path = ByAttribute ? given[0] : Value::none();
  std::pair<const Builtin*, Arguments> test;
  if (given.size() > size_t{ByAttribute}) test = named_builtin(call, ByAttribute, find_test);
  std::vector<Value> kept;
  for (const Value& element : input(call)) {
    Value result = follow(element, path, call.budget());
    if (test.first != nullptr) result = invoke(*test.first, result, test.second, call.budget());
    if (result.truthy() == Keeps) kept.push_back(element);
  }
  return generator(std::move(kept), call);
}

constexpr Builtin kFilters[] = {
    {"batch", "linecount fill_with", batch},
    {"dictsort", "case_sensitive by reverse", dictsort},
    {"first", "", first},
    {"groupby", "attribute default case_sensitive", groupby},
    {"items", "", items},
    {"join", "d attribute", join},
    {"last", "", last},
    {"list", "", list},
    {"map", "*", map},
    {"max", "case_sensitive attribute", extreme<Operator::greater>},
    {"min", "case_sensitive attribute", extreme<Operator::less>},
    {"reject", "*", select<false, false>},
    {"rejectattr", "*", select<false, true>},
    {"reverse", "", reverse},
    {"select", "*", select<true, false>},
    {"selectattr", "*", select<true, true>},
    {"slice", "slices fill_with", slice},
    {"sort", "reverse case_sensitive attribute", sort},
    {"sum", "attribute start", sum},
    {"unique", "case_sensitive attribute", unique},
};

}  // namespace

std::span<const Builtin> list_filters() { return kFilters; }

}  // namespace sfi::jinja
