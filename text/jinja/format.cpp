#include "text/jinja/format.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/access.h"
#include "text/jinja/format_field.h"
#include "text/jinja/print.h"

namespace sfi::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Removes and returns the first byte if it is one of `wanted`, else returns zero.
char take(Text& text, std::string_view wanted) {
  if (text.empty() || wanted.find(text.view()[0]) == kNowhere) return 0;
  return std::exchange(text, text.substr(1)).view()[0];
}

Text take_until(Text& text, std::string_view stops) {
  const size_t size = std::min(text.view().find_first_of(stops), text.size());
  return std::exchange(text, text.substr(size)).substr(0, size);
}

std::optional<int64_t> take_number(Text& text) {
  std::optional<int64_t> number;
  while (const char digit = take(text, "0123456789")) {
    if (number > INT32_MAX) refuse("a number in a format passed the size limit");
    number = number.value_or(0) * 10 + (digit - '0');
  }
  return number;
}

FieldStyle take_percent_style(Text& rest) {
  FieldStyle style;
  style.align = '>';
  bool zeros = false;
  while (const char flag = take(rest, "-+ #0")) {
    if (flag == '-') style.align = '<';
    if (flag == '+' || (flag == ' ' && style.sign == 0)) style.sign = flag;
    style.alternate |= flag == '#';
    zeros |= flag == '0';
  }
  style.width = take_number(rest).value_or(0);
  if (take(rest, ".") != 0) style.precision = take_number(rest).value_or(0);
  style.type = take(rest, "srcdiuoxXeEfFgG");
  if (style.type == 0) refuse("unsupported format after '%': '{}'", excerpt(rest.view()));
  if (style.type == 'i' || style.type == 'u') style.type = 'd';
  if (zeros && style.align == '>' && std::string_view("src").find(style.type) == kNowhere) {
    style.fill = "0";
    style.align = '=';
  }
  return style;
}

Text percent_field(Value value, FieldStyle style, Budget& budget) {
  if (style.type == 's' || style.type == 'r' || (style.type == 'c' && value.is<Text>())) {
    value = Value(style.type == 'r' ? to_repr(value, budget) : to_text(value, budget));
    style.type = 's';
  } else if (style.type == 'd' && value.is<double>() && std::abs(value.as_number()) < 0x1p63) {
    value = Value::integer(static_cast<int64_t>(value.as_number()));
  }
  return format_field(value, style, budget);
}

FieldStyle parse_brace_style(const Text& specification, bool for_number) {
  FieldStyle style;
  Text rest = specification;
  const size_t fill_size = first_char(rest.view()).size;
  Text after_fill = rest.substr(fill_size);
  style.align = take(after_fill, "<>^=");
  const bool has_fill = style.align != 0;
  if (has_fill) {
    style.fill = rest.view().substr(0, fill_size);
    rest = after_fill;
  } else {
    style.align = take(rest, "<>^=");
  }
  style.sign = take(rest, "+ ");
  if (style.sign == 0) take(rest, "-");
  style.alternate = take(rest, "#") != 0;
  if (take(rest, "0") != 0 && !has_fill) {
    style.fill = "0";
    if (style.align == 0 && for_number) style.align = '=';
  }
  style.width = take_number(rest).value_or(0);
  style.grouping = take(rest, ",_");
  if (take(rest, ".") != 0) style.precision = take_number(rest);
  style.type = take(rest, "sbcdoxXeEfFgG%");
  if (!rest.empty()) refuse("unsupported format '{}'", excerpt(specification.view()));
  return style;
}

class BraceFormatter {
 public:
  BraceFormatter(const Arguments& arguments, Budget& budget)
      : positional_(arguments.positional),
        named_(make_dict(arguments.named, budget)),
        budget_(budget) {}

  Text format(Text rest) {
    const Budget::Level level(budget_);
    budget_.scan(rest.size());
    TextBuilder out(budget_);
    while (true) {
      out.append(take_until(rest, "{}"));
      if (rest.empty()) return out.finish();
      if (rest.view().starts_with("{{") || rest.view().starts_with("}}")) {
        out.append(rest.substr(0, 1));
        rest = rest.substr(2);
      } else {
        const size_t size = field_size(rest.view());
        out.append(field(rest.substr(1, size - 2)));
        rest = rest.substr(size);
      }
    }
  }

 private:
  static size_t field_size(std::string_view text) {
    int64_t depth = 0;
    for (size_t i = 0; i < text.size() && depth >= 0; ++i) {
      depth += int{text[i] == '{'} - int{text[i] == '}'};
      if (depth == 0) return i + 1;
    }
    refuse("a format has an unmatched brace");
  }

  Text field(Text rest) {
    budget_.step();
    Value value = argument(take_until(rest, "!:"));
    if (take(rest, "!") != 0) {
      const char conversion = take(rest, "rs");
      if (conversion == 0) refuse("a format's conversion must be !r or !s");
      value = Value(conversion == 'r' ? to_repr(value, budget_) : to_text(value, budget_));
    }
    if (!rest.empty() && take(rest, ":") == 0) refuse("expected ':' after a format's conversion");
    const Text specification = format(rest);
    if (specification.empty()) return to_text(value, budget_);
    TextBuilder out(budget_);
    out.quote_all_if(specification.has_quoted());
    out.append(format_field(value, parse_brace_style(specification, value.is_number()), budget_));
    return out.finish();
  }

  static Value as_key(const Text& name) {
    Text rest = name;
    const std::optional<int64_t> index = take_number(rest);
    return index && rest.empty() ? Value::integer(*index) : Value(name);
  }

  Value argument(Text path) {
    const Text name = take_until(path, ".[");
    const Value key = name.empty() ? Value::integer(next_index_++) : as_key(name);
    const Value* found = named_.get<Dict>()->find(key);
    if (key.is_integer() && key.as_integer() < std::ssize(positional_)) {
      found = &positional_[key.as_integer()];
    }
    if (found == nullptr) refuse("format() has no argument for '{{{}}}'", excerpt(name.view()));
    Value value = *found;
    while (const char kind = take(path, ".[")) {
      budget_.step();
      value = kind == '.' ? get_attribute(value, take_until(path, ".[").view(), budget_)
                          : get_item(value, as_key(take_until(path, "]")), budget_);
      take(path, "]");
    }
    return value;
  }

  const std::vector<Value>& positional_;
  Value named_;
  Budget& budget_;
  int64_t next_index_ = 0;
};

}  // namespace

Text format_percent(const Text& pattern, const Value& values, Budget& budget) {
  const bool is_tuple = values.is_list_of_type(List::Type::tuple);
  const List positional = is_tuple ? *values.get<List>() : List({values});
  size_t num_used = 0;
  budget.scan(pattern.size());
  TextBuilder out(budget);
  Text rest = pattern;
  for (out.append(take_until(rest, "%")); take(rest, "%") != 0; out.append(take_until(rest, "%"))) {
    budget.step();
    if (rest.view().starts_with('%')) {
      out.append(std::exchange(rest, rest.substr(1)).substr(0, 1));
    } else if (take(rest, "(") != 0) {
      const Text key = take_until(rest, ")");
      take(rest, ")");
      const Value value = values.member(key.view());
      if (value.is<Undefined>()) refuse("the format has no value for '{}'", excerpt(key.view()));
      out.append(percent_field(value, take_percent_style(rest), budget));
    } else {
      if (num_used == positional.size()) refuse("the format has too few values");
      out.append(percent_field(positional[num_used++], take_percent_style(rest), budget));
    }
  }
  const bool is_mapping =
      !is_tuple && (values.is<Dict>() || is_indexed(values) || values.is<Undefined>());
  if (num_used < positional.size() && !is_mapping) refuse("the format has too many values");
  return out.finish();
}

Text format_braces(const Text& pattern, const Arguments& arguments, Budget& budget) {
  return BraceFormatter(arguments, budget).format(pattern);
}

}  // namespace sfi::jinja
