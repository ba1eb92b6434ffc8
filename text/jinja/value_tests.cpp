// Jinja's tests, as in `x is defined`.
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace sfi::jinja {
namespace {

template <typename... Types>
Value is_any(const Call& call) {
  return Value::boolean((call.self().is<Types>() || ...));
}

template <typename... Types>
Value is_long_or_any(const Call& call) {
  return Value::boolean(object_as<LongInteger>(call.self()) != nullptr ||
                        is_any<Types...>(call).truthy());
}

Value is_defined(const Call& call) { return Value::boolean(!call.self().is<Undefined>()); }

template <bool Wanted>
Value is_exactly(const Call& call) {
  return Value::boolean(call.self().is<bool>() && call.self().truthy() == Wanted);
}

Value is_sequence(const Call& call) {
  return Value::boolean(is_indexed(call.self()) || is_any<Undefined, Text, Dict>(call).truthy());
}

Value is_callable(const Call& call) {
  const Object* object = call.self().get<Object>();
  return Value::boolean(object == nullptr ? call.self().is<Undefined>() : object->is_callable());
}

Value is_escaped(const Call& call) {
  return Value::boolean(call.self().is<Text>() && call.self().as_text().is_markup());
}

Value leaves(const Call& call, const Value& divisor, int64_t remainder) {
  const Value rest = calculate(Operator::modulo, call.self(), divisor, call.budget());
  return Value::boolean(compare(Operator::equal, rest, Value::integer(remainder), call.budget()));
}

template <int64_t Remainder>
Value has_parity(const Call& call) {
  return leaves(call, Value::integer(2), Remainder);
}

Value is_divisible(const Call& call) { return leaves(call, call.at("num"), 0); }

template <Operator Op>
Value compares(const Call& call) {
  return Value::boolean(compare(Op, call.self(), call.at("other"), call.budget()));
}

// Values are immutable, so two of one type that are equal count as the same.
Value is_same(const Call& call) {
  return Value::boolean(call.self().type_name() == call.at("other").type_name() &&
                        compares<Operator::equal>(call).truthy());
}

template <const Builtin* (*Find)(std::string_view)>
Value names_builtin(const Call& call) {
  return Value::boolean(call.self().is<Text>() && Find(call.self().as_text().view()) != nullptr);
}

constexpr Builtin kTests[] = {
    {"!=", "other", compares<Operator::not_equal>},
    {"<", "other", compares<Operator::less>},
    {"<=", "other", compares<Operator::less_equal>},
    {"==", "other", compares<Operator::equal>},
    {">", "other", compares<Operator::greater>},
    {">=", "other", compares<Operator::greater_equal>},
    {"boolean", "", is_any<bool>},
    {"callable", "", is_callable},
    {"defined", "", is_defined},
    {"divisibleby", "num", is_divisible},
    {"eq", "other", compares<Operator::equal>},
    {"equalto", "other", compares<Operator::equal>},
    {"escaped", "", is_escaped},
    {"even", "", has_parity<0>},
    {"false", "", is_exactly<false>},
    {"filter", "", names_builtin<find_filter>},
    {"float", "", is_any<double>},
    {"ge", "other", compares<Operator::greater_equal>},
    {"greaterthan", "other", compares<Operator::greater>},
    {"gt", "other", compares<Operator::greater>},
    {"in", "other", compares<Operator::in>},
    {"integer", "", is_long_or_any<int64_t>},
    {"iterable", "", is_any<Undefined, Text, List, Dict>},
    {"le", "other", compares<Operator::less_equal>},
    {"lessthan", "other", compares<Operator::less>},
    {"lower", "", is_in_case<false>},
    {"lt", "other", compares<Operator::less>},
    {"mapping", "", is_any<Dict>},
    {"ne", "other", compares<Operator::not_equal>},
    {"none", "", is_any<None>},
    {"number", "", is_long_or_any<bool, int64_t, double>},
    {"odd", "", has_parity<1>},
    {"sameas", "other", is_same},
    {"sequence", "", is_sequence},
    {"string", "", is_any<Text>},
    {"test", "", names_builtin<find_test>},
    {"true", "", is_exactly<true>},
    {"undefined", "", is_any<Undefined>},
    {"upper", "", is_in_case<true>},
};

}  // namespace

std::span<const Builtin> value_tests() { return kTests; }

}  // namespace sfi::jinja
