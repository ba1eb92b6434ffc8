#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "text/jinja/format.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace sfi::jinja {
namespace {

void refuse_overflow(bool overflowed) {
  if (overflowed) refuse("an integer passed the size limit of 64 bits");
}

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) refuse_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) refuse_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t on_integers(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  if (op == Operator::add) {
    refuse_overflow(__builtin_add_overflow(a, b, &result));
  } else if (op == Operator::subtract) {
    refuse_overflow(__builtin_sub_overflow(a, b, &result));
  } else if (op == Operator::multiply) {
    refuse_overflow(__builtin_mul_overflow(a, b, &result));
  } else if (op == Operator::power) {
    result = integer_power(a, b);
  } else if (b == -1) {  // the processor traps on the lowest integer
    result = op == Operator::modulo ? 0 : on_integers(Operator::subtract, 0, a);
  } else {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::modulo ? a % b + (rounded_up ? b : 0) : a / b - int{rounded_up};
  }
  return result;
}

double on_floats(Operator op, double a, double b) {
  if (op == Operator::add) return a + b;
  if (op == Operator::subtract) return a - b;
  if (op == Operator::multiply) return a * b;
  if (op == Operator::divide) return a / b;
  if (op == Operator::power) {
    const double result = std::pow(a, b);
    if (!std::isfinite(result) && std::isfinite(a) && std::isfinite(b)) {
      refuse("{} ** {} is not a finite real number", a, b);
    }
    return result;
  }
  const double rest = std::fmod(a, b);
  const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
  if (op == Operator::modulo) return std::copysign(rounded_up ? rest + b : rest, b);
  const double quotient = std::round((a - rest) / b - int{rounded_up});
  return quotient == 0 ? std::copysign(0.0, a / b) : quotient;
}

Value on_numbers(Operator op, const Value& left, const Value& right) {
  const bool divides =
      op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo;
  if (divides && right.as_number() == 0) refuse("division by zero");
  if (left.is_integer() && right.is_integer() && op != Operator::divide &&
      (op != Operator::power || right.as_integer() >= 0)) {
    return Value::integer(on_integers(op, left.as_integer(), right.as_integer()));
  }
  return Value::real(on_floats(op, left.as_number(), right.as_number()));
}

bool is_list_or_tuple(const Value& value) {
  return value.is_list_of_type(List::Type::list) || value.is_list_of_type(List::Type::tuple);
}

Text add_texts(const Text& left, const Text& right, Budget& budget) {
  if (!left.is_markup() && !right.is_markup()) return Text::concatenate(left, right, budget);
  TextBuilder out(budget);
  out.append(escape_html(left, budget));
  out.append(escape_html(right, budget));
  return out.finish(true);
}

Value repeat(const Value& sequence, int64_t times, Budget& budget) {
  const size_t count = sequence.truthy() ? std::max<int64_t>(times, 0) : 0;
  if (const Text* text = sequence.get<Text>()) {
    budget.allocate(count, text->size());  // refuses a huge count at once
    budget.step(count);
    TextBuilder out(budget);
    for (size_t i = 0; i < count; ++i) out.append(*text);
    return Value(out.finish(text->is_markup()));
  }
  const List& list = *sequence.get<List>();
  budget.allocate(count, list.size() * sizeof(Value));
  std::vector<Value> elements;
  elements.reserve(count * list.size());
  for (size_t i = 0; i < count * list.size(); ++i) elements.push_back(list[i % list.size()]);
  return make_list(std::move(elements), budget, list.type());
}

}  // namespace

Value calculate(Operator op, const Value& left, const Value& right, Budget& budget) {
  if (op == Operator::join) {
    return Value(Text::concatenate(to_text(left, budget), to_text(right, budget), budget));
  }
  if (left.is_number() && right.is_number()) return on_numbers(op, left, right);
  if (op == Operator::add && left.is<Text>() && right.is<Text>()) {
    return Value(add_texts(left.as_text(), right.as_text(), budget));
  }
  if (op == Operator::add && is_list_or_tuple(left) && left.type_name() == right.type_name()) {
    return Value(List::concatenate(*left.get<List>(), *right.get<List>(), budget));
  }
  if (op == Operator::multiply && (left.is_integer() || right.is_integer())) {
    const Value& sequence = left.is_integer() ? right : left;
    if (sequence.is<Text>() || is_list_or_tuple(sequence)) {
      return repeat(sequence, (left.is_integer() ? left : right).as_integer(), budget);
    }
  }
  if (op == Operator::modulo && left.is<Text>()) {
    return Value(format_percent(left.as_text(), right, budget));
  }
  for (const Value* operand : {&left, &right}) {
    if (operand->is<Undefined>()) operand->reject_as_not("an operand");
  }
  constexpr std::string_view kSymbols[] = {"+", "-", "*", "/", "//", "%", "**"};
  refuse("'{}' does not apply to {} and {}", kSymbols[static_cast<size_t>(op)], left.type_name(),
         right.type_name());
}

}  // namespace sfi::jinja
