#include "text/jinja/format_field.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

constexpr int64_t kMaxPrecision = 300;

bool is_one_of(char c, std::string_view all) { return all.find(c) != std::string_view::npos; }

std::string integer_digits(int64_t number, char type) {
  const uint64_t size = number < 0 ? -static_cast<uint64_t>(number) : number;
  return fmt::format(fmt::runtime(std::string("{:") + (type == 0 ? 'd' : type) + "}"), size);
}

std::string float_digits(double size, const FieldStyle& style) {
  const int64_t precision = style.precision.value_or(6);
  if (precision > kMaxPrecision) refuse("a precision passed the size limit of {}", kMaxPrecision);
  if (style.type == '%') return fmt::format("{:.{}f}%", size * 100, precision);
  if (style.type == 0 && (!style.precision || !std::isfinite(size))) return float_repr(size);
  if (style.type == 0) {  // as g, but with room for a digit after the point
    std::string text = fmt::format("{:.{}g}", size, precision);
    if (text.find_first_of(".e") != std::string::npos) return text;
    if (std::ssize(text) < precision) return text + ".0";
    const std::string_view rest = std::string_view(text).substr(1, text.find_last_not_of('0'));
    const std::string_view fraction = size == 0 ? "" : rest;
    return fmt::format("{}{}{}e+{:02}", text[0], fraction.empty() ? "" : ".", fraction,
                       text.size() - 1);
  }
  if (!is_one_of(style.type, "eEfFgG")) refuse("'{}' is not a format for a float", style.type);
  const std::string pattern =
      fmt::format("{{:{}.{}{}}}", style.alternate ? "#" : "", precision, style.type);
  return fmt::format(fmt::runtime(pattern), size);
}

void group_digits(std::string& digits, const FieldStyle& style) {
  const bool is_decimal = !is_one_of(style.type, "boxX");
  const size_t group = is_decimal ? 3 : 4;
  size_t end =
      std::min(is_decimal ? digits.find_first_not_of("0123456789") : SIZE_MAX, digits.size());
  for (; end > group; end -= group) digits.insert(end - group, 1, style.grouping);
}

// `prefix` is a number's sign and base.
Text align(std::string_view prefix, const Text& body, char fallback, const FieldStyle& style,
           Budget& budget) {
  budget.scan(body.size());
  const char side = style.align == 0 ? fallback : style.align;
  const int64_t missing =
      std::max<int64_t>(style.width - std::ssize(prefix) - count_chars(body.view()), 0);
  const int64_t inside = side == '=' ? missing : 0;
  int64_t before = side == '>' ? missing : 0;
  if (side == '^') before = missing / 2;
  TextBuilder out(budget);
  out.repeat(style.fill, before);
  out.append(prefix);
  out.repeat(style.fill, inside);
  out.append(body);
  out.repeat(style.fill, missing - before - inside);
  return out.finish();
}

Text format_number(const Value& value, const FieldStyle& style, Budget& budget) {
  const double number = value.as_number();
  std::string prefix;
  if (style.sign != 0) prefix = style.sign;
  if (std::signbit(number) && !std::isnan(number)) prefix = "-";
  std::string digits;
  if (value.is_integer() && (style.type == 0 || is_one_of(style.type, "bdoxX"))) {
    digits = integer_digits(value.as_integer(), style.type);
    if (style.alternate && is_one_of(style.type, "boxX")) prefix += {'0', style.type};
    const int64_t min_digits = std::min(style.precision.value_or(0), kMaxPrecision);
    if (min_digits > std::ssize(digits)) digits.insert(0, min_digits - digits.size(), '0');
  } else {
    digits = float_digits(std::abs(number), style);
  }
  if (style.grouping != 0) group_digits(digits, style);
  return align(prefix, Text(std::move(digits), false), '>', style, budget);
}

}  // namespace

Text format_field(const Value& value, const FieldStyle& style, Budget& budget) {
  if (style.type == 'c' && value.is_integer()) {
    const int64_t code = value.as_integer();
    if (code < 0 || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      refuse("{} is not a character", code);
    }
    std::string character;
    append_char(character, static_cast<char32_t>(code));
    return align("", Text(std::move(character), true), '>', style, budget);  // it may be a user's
  }
  if (value.is_number()) return format_number(value, style, budget);
  if (style.type != 0 && style.type != 's') value.reject_as_not("a number");
  Text text = value.as_text();
  if (style.precision) text = text.substr(0, char_offset(text.view(), *style.precision, budget));
  return align("", text, '<', style, budget);
}

}  // namespace sfi::jinja
