// The methods of Python's list and dict that leave them unchanged.
#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"

namespace sfi::jinja {
namespace {

Value copy(const Call& call) { return call.self(); }

Value count(const Call& call) {
  int64_t total = 0;
  for (const Value& element : *call.self().get<List>()) {
    total += int{compare(Operator::equal, element, call.at("value"), call.budget())};
  }
  return Value::integer(total);
}

Value index(const Call& call) {
  const List& list = *call.self().get<List>();
  for (int64_t i = 0; i < std::ssize(list); ++i) {
    if (compare(Operator::equal, list[i], call.at("value"), call.budget()))
      return Value::integer(i);
  }
  refuse("the value is not in the list");
}

Value get(const Call& call) {
  const Value* found = look_up(*call.self().get<Dict>(), call.at("key"), call.budget());
  return found == nullptr ? call.or_none("default") : *found;
}

template <List::Type Type>
Value view(const Call& call) {
  return dict_view(*call.self().get<Dict>(), Type, call.budget());
}

constexpr Builtin kListMethods[] = {
    {"copy", "", copy},
    {"count", "value", count},
    {"index", "value", index},
};

constexpr Builtin kDictMethods[] = {
    {"copy", "", copy},
    {"get", "key default", get},
    {"items", "", view<List::Type::dict_items>},
    {"keys", "", view<List::Type::dict_keys>},
    {"values", "", view<List::Type::dict_values>},
};

}  // namespace

std::span<const Builtin> list_methods() { return kListMethods; }

std::span<const Builtin> dict_methods() { return kDictMethods; }

}  // namespace sfi::jinja
