#include "text/jinja/builtin.h"

#include <algorithm>

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/print.h"

namespace sfi::jinja {
namespace {

constexpr std::string_view kListMutators = "append clear extend insert pop remove reverse sort";
constexpr std::string_view kDictMutators = "clear pop popitem setdefault update";
constexpr std::string_view kObjectMethods = "changed cycle next reset";

// The place of `word` among `words`, which have spaces between.
std::optional<size_t> place_of(std::string_view word, std::string_view words) {
  for (size_t place = 0; !words.empty(); ++place) {
    const std::string_view first = words.substr(0, words.find(' '));
    if (first == word) return place;
    words.remove_prefix(std::min(first.size() + 1, words.size()));
  }
  return std::nullopt;
}

const Builtin* find_in(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace

Call::Call(const Builtin& builtin, const Value& self, const Arguments& arguments, Budget& budget)
    : builtin_(builtin), self_(self), arguments_(arguments), budget_(budget) {
  const std::string_view parameters = builtin.parameters;
  if (parameters == "*") return;
  const size_t count = parameters.empty() ? 0 : std::ranges::count(parameters, ' ') + 1;
  if (arguments.positional.size() > count) {
    refuse("'{}' takes at most {} arguments", builtin.name, count);
  }
  for (const auto& [key, value] : arguments.named) {
    const std::optional<size_t> place = place_of(key.as_text().view(), parameters);
    if (!place || *place < arguments.positional.size()) {
      refuse("'{}' got an unexpected argument '{}'", builtin.name, excerpt(key.as_text().view()));
    }
  }
}

Text Call::text() const { return to_text(self_, budget_); }

const Value* Call::find(std::string_view parameter) const {
  const std::optional<size_t> place = place_of(parameter, builtin_.parameters);
  if (place && *place < arguments_.positional.size()) return &arguments_.positional[*place];
  for (const auto& [key, value] : arguments_.named) {
    if (key.as_text().view() == parameter) return &value;
  }
  return nullptr;
}

const Value& Call::at(std::string_view parameter) const {
  const Value* found = find(parameter);
  if (found == nullptr) refuse("'{}' needs the argument '{}'", builtin_.name, parameter);
  return *found;
}

Value Call::or_none(std::string_view parameter) const {
  const Value* found = find(parameter);
  return found == nullptr ? Value::none() : *found;
}

bool Call::flag(std::string_view parameter) const { return or_none(parameter).truthy(); }

int64_t Call::integer_or(std::string_view parameter, int64_t fallback) const {
  const Value value = or_none(parameter);
  return value.is<None>() ? fallback : value.as_integer();
}

Text Call::text_or(std::string_view parameter, std::string_view fallback) const {
  const Value* found = find(parameter);
  return found == nullptr ? Text(std::string(fallback), false) : to_text(*found, budget_);
}

Value invoke(const Builtin& builtin, const Value& self, const Arguments& arguments,
             Budget& budget) {
  const Budget::Level level(budget);  // `map` can invoke `map`
  budget.step(1 + arguments.positional.size() + arguments.named.size());
  return builtin.run(Call(builtin, self, arguments, budget));
}

Value bind(const Builtin& builtin, const Value& self, Budget& budget) {
  const auto body = [&builtin, self, &budget](const Arguments& arguments) {
    return invoke(builtin, self, arguments, budget);
  };
  return make_function(body, budget, self.depth());
}

const Builtin* find_filter(std::string_view name) {
  for (const auto table : {text_filters(), list_filters(), value_filters()}) {
    if (const Builtin* found = find_in(table, name)) return found;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) { return find_in(value_tests(), name); }

const Builtin* find_global(std::string_view name) { return find_in(globals(), name); }

const Builtin* find_method(const Value& self, std::string_view name) {
  if (self.is<Text>()) return find_in(text_methods(), name);
  if (self.is<Dict>()) return find_in(dict_methods(), name);
  return self.is<List>() ? find_in(list_methods(), name) : nullptr;
}

bool is_mutator(const Value& self, std::string_view name) {
  return (self.is<Dict>() && place_of(name, kDictMutators)) ||
         (self.is_list_of_type(List::Type::list) && place_of(name, kListMutators));
}

bool is_method_name(std::string_view name) {
  for (const auto table : {text_methods(), list_methods(), dict_methods()}) {
    if (find_in(table, name) != nullptr) return true;
  }
  return place_of(name, kListMutators) || place_of(name, kDictMutators) ||
         place_of(name, kObjectMethods);
}

}  // namespace sfi::jinja
