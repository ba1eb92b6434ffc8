#include <algorithm>
#include <compare>
#include <numeric>

#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/dict.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace sfi::jinja {
namespace {

bool equal(const Value& left, const Value& right, Budget& budget);

long double exact(const Value& number) {
  if (number.is_integer()) return static_cast<long double>(number.as_integer());
  return number.as_number();
}

size_t common_prefix(const List& left, const List& right, Budget& budget) {
  size_t size = 0;
  while (size < left.size() && size < right.size() && equal(left[size], right[size], budget))
    ++size;
  return size;
}

bool equal_dicts(const Dict& left, const Dict& right, Budget& budget) {
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), [&](const auto& entry) {
           const Value* other = look_up(right, entry.first, budget);
           return other != nullptr && equal(entry.second, *other, budget);
         });
}

bool equal(const Value& left, const Value& right, Budget& budget) {
  budget.step();
  if (left.is<Text>() && right.is<Text>()) {
    if (left.as_text().size() != right.as_text().size()) return false;
    budget.scan(left.as_text().size());
    return left.as_text().view() == right.as_text().view();
  }
  if (left.is_number() && right.is_number()) return exact(left) == exact(right);
  if (left.type_name() != right.type_name()) return false;
  if (const List* list = left.get<List>()) {
    const List& other = *right.get<List>();
    return list->size() == other.size() && common_prefix(*list, other, budget) == other.size();
  }
  if (const Dict* dict = left.get<Dict>()) {
    return dict == right.get<Dict>() || equal_dicts(*dict, *right.get<Dict>(), budget);
  }
  return left.get<Object>() == right.get<Object>();
}

std::partial_ordering order(const Value& left, const Value& right, Budget& budget) {
  budget.step();
  if (left.is_number() && right.is_number()) return exact(left) <=> exact(right);
  if (left.is<Text>() && right.is<Text>()) {
    budget.scan(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_text().view() <=> right.as_text().view();
  }
  for (const List::Type type : {List::Type::list, List::Type::tuple}) {
    if (!left.is_list_of_type(type) || !right.is_list_of_type(type)) continue;
    const List& a = *left.get<List>();
    const List& b = *right.get<List>();
    const size_t same = common_prefix(a, b, budget);
    if (same == a.size() || same == b.size()) return a.size() <=> b.size();
    return order(a[same], b[same], budget);
  }
  refuse("{} and {} cannot be ordered", left.type_name(), right.type_name());
}

bool contains(const Value& container, const Value& wanted, Budget& budget) {
  if (const Text* text = container.get<Text>()) {
    return find_first(text->view(), wanted.as_text().view(), budget) != std::string_view::npos;
  }
  if (const Dict* dict = container.get<Dict>()) return look_up(*dict, wanted, budget) != nullptr;
  for (const Value& element : elements_of(container, budget)) {
    if (equal(element, wanted, budget)) return true;
  }
  return false;
}

}  // namespace

bool compare(Operator op, const Value& left, const Value& right, Budget& budget) {
  if (op == Operator::equal) return equal(left, right, budget);
  if (op == Operator::not_equal) return !equal(left, right, budget);
  if (op == Operator::in) return contains(right, left, budget);
  if (op == Operator::not_in) return !contains(right, left, budget);
  const std::partial_ordering result = order(left, right, budget);
  if (op == Operator::less) return std::is_lt(result);
  if (op == Operator::less_equal) return std::is_lteq(result);
  return op == Operator::greater ? std::is_gt(result) : std::is_gteq(result);
}

std::vector<size_t> sorted_order(const std::vector<Value>& keys, bool reverse, Budget& budget) {
  std::vector<size_t> indexes(keys.size());
  std::iota(indexes.begin(), indexes.end(), 0);
  std::ranges::stable_sort(indexes, [&](size_t a, size_t b) {
    return compare(reverse ? Operator::greater : Operator::less, keys[a], keys[b], budget);
  });
  return indexes;
}

}  // namespace sfi::jinja
