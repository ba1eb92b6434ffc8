// The filters on numbers, and on values of any type.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace sfi::jinja {
namespace {

// Without the white space, plus sign and underscores that Python allows in a number.
std::string bare_number(const Text& text, Budget& budget) {
  budget.scan(text.size());
  std::string_view rest = strip(text, Value::none(), Side::both, budget).view();
  if (rest.starts_with('+') && !rest.starts_with("+-")) rest.remove_prefix(1);
  std::string bare(rest);
  if (!rest.starts_with('_') && !rest.ends_with('_') && rest.find("__") == std::string_view::npos) {
    std::erase(bare, '_');
  }
  return bare;
}

template <typename Number, typename... Base>
std::optional<Number> parse_whole(const std::string& text, Base... base) {
  Number number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number, base...);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

std::optional<double> to_number(const Value& value, Budget& budget) {
  if (value.is_number() || value.is<Undefined>()) return value.as_number();
  if (!value.is<Text>()) return std::nullopt;
  return parse_whole<double>(bare_number(value.as_text(), budget));
}

Value whole_part(double number) {
  if (!(std::abs(number) < 0x1p63)) refuse("an integer passed the size limit of 64 bits");
  return Value::integer(static_cast<int64_t>(number));
}

Value to_int(const Call& call) {
  if (call.self().is_integer()) return Value::integer(call.self().as_integer());
  if (object_as<LongInteger>(call.self()) != nullptr) return call.self();
  const int64_t base = call.integer_or("base", 10);
  if (call.self().is<Text>() && base >= 2 && base <= 36) {
    std::string digits = bare_number(call.text(), call.budget());
    for (const auto& [prefix, its_base] : {std::pair{"0b", 2}, {"0o", 8}, {"0x", 16}}) {
      if (base == its_base && digits.starts_with(prefix)) digits.erase(0, 2);
    }
    const std::optional<int64_t> parsed = parse_whole<int64_t>(digits, static_cast<int>(base));
    if (parsed) return Value::integer(*parsed);
  }
  const std::optional<double> number = to_number(call.self(), call.budget());
  if (number && std::isfinite(*number)) return whole_part(*number);
  return call.find("default") == nullptr ? Value::integer(0) : call.at("default");
}

Value to_float(const Call& call) {
  if (const auto number = to_number(call.self(), call.budget())) return Value::real(*number);
  return call.find("default") == nullptr ? Value::real(0) : call.at("default");
}

Value absolute(const Call& call) {
  if (!call.self().is_integer()) return Value::real(std::abs(call.self().as_number()));
  const Value sign = Value::integer(call.self().as_integer() < 0 ? -1 : 1);
  return calculate(Operator::multiply, call.self(), sign, call.budget());
}

Value round_number(const Call& call) {
  const double number = call.self().as_number();
  const int64_t digits = std::clamp<int64_t>(call.integer_or("precision", 0), -300, 300);
  const double scale = std::pow(10.0, static_cast<double>(digits));
  const Text method = call.text_or("method", "common");
  // Python goes through an integer, which has no negative zero.
  if (method.view() == "ceil") return Value::real(std::ceil(number * scale) / scale + 0.0);
  if (method.view() == "floor") return Value::real(std::floor(number * scale) / scale + 0.0);
  if (method.view() != "common") refuse("the method of 'round' must be common, ceil or floor");
  if (digits < 0) {
    const double unit = std::pow(10.0, static_cast<double>(-digits));
    const double rounded = std::nearbyint(number / unit) * unit;
    return call.self().is_integer() ? whole_part(rounded) : Value::real(rounded);
  }
  if (call.self().is_integer()) return Value::integer(call.self().as_integer());
  call.budget().step(digits);
  return Value::real(parse_whole<double>(fmt::format("{:.{}f}", number, digits)).value_or(number));
}

Value or_default(const Call& call) {
  if (!call.self().is<Undefined>() && (call.self().truthy() || !call.flag("boolean"))) {
    return call.self();
  }
  return call.find("default_value") == nullptr ? Value(Text()) : call.at("default_value");
}

Value attribute(const Call& call) {
  const Text& name = call.at("name").as_text();
  call.budget().scan(name.size());
  return own_attribute(call.self(), name.view(), call.budget()).value_or(Value());
}

Value length(const Call& call) { return Value::integer(length_of(call.self(), call.budget())); }

constexpr Builtin kFilters[] = {
    {"abs", "", absolute},
    {"attr", "name", attribute},
    {"count", "", length},
    {"d", "default_value boolean", or_default},
    {"default", "default_value boolean", or_default},
    {"float", "default", to_float},
    {"int", "default base", to_int},
    {"length", "", length},
    {"round", "precision method", round_number},
};

}  // namespace

std::span<const Builtin> value_filters() { return kFilters; }

}  // namespace sfi::jinja
