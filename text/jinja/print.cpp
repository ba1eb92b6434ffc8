#include "text/jinja/print.h"

#include <fmt/format.h>

#include <cmath>

#include "text/jinja/object.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

void print(const Value& value, TextBuilder& out);

void print_string(const Text& text, TextBuilder& out) {
  std::string_view rest = text.view();
  out.quote_all_if(text.has_quoted());
  const auto holds = [&](char c) { return rest.find(c) != std::string_view::npos; };
  const std::string_view quote = holds('\'') && !holds('"') ? "\"" : "'";
  const auto is_plain = [&](char32_t code) {
    return code != '\\' && code != static_cast<char32_t>(quote[0]) && is_printable(code);
  };
  if (text.is_markup()) out.append("Markup(");
  out.append(quote);
  while (true) {
    const size_t plain = prefix_bytes(rest, is_plain);
    out.append(rest.substr(0, plain));
    if (plain == rest.size()) break;
    const Utf8Char c = first_char(rest.substr(plain));
    const size_t named = std::u32string_view(U"\\'\n\r\t").find(c.code);
    out.append(named == std::u32string_view::npos ? python_escape(c.code)
                                                  : std::string{'\\', "\\'nrt"[named]});
    rest.remove_prefix(plain + c.size);
  }
  out.append(quote);
  if (text.is_markup()) out.append(")");
}

void print_list(const Value& value, TextBuilder& out) {
  const List& list = *value.get<List>();
  if (list.type() == List::Type::generator) return out.append("<generator object>");
  const bool is_tuple = list.type() == List::Type::tuple;
  const bool is_named = !is_tuple && list.type() != List::Type::list;
  if (is_named) out.append(fmt::format("{}(", value.type_name()));
  out.append(is_tuple ? "(" : "[");
  for (size_t i = 0; i < list.size(); ++i) {
    if (i > 0) out.append(", ");
    print(list[i], out);
  }
  if (is_tuple && list.size() == 1) out.append(",");
  out.append(is_tuple ? ")" : "]");
  if (is_named) out.append(")");
}

void print_dict(const Dict& dict, TextBuilder& out) {
  out.append("{");
  std::string_view separator;
  for (const auto& [key, value] : dict.entries()) {
    out.append(std::exchange(separator, ", "));
    print(key, out);
    out.append(": ");
    print(value, out);
  }
  out.append("}");
}

void print(const Value& value, TextBuilder& out) {
  const Budget::Level level(out.budget());
  if (const Text* text = value.get<Text>()) return print_string(*text, out);
  if (value.is<List>()) return print_list(value, out);
  if (const Dict* dict = value.get<Dict>()) return print_dict(*dict, out);
  if (const Object* object = value.get<Object>()) return object->print(out);
  if (value.is<bool>()) return out.append(value.truthy() ? "True" : "False");
  if (value.is<int64_t>()) return out.append(std::to_string(value.as_integer()));
  if (value.is<double>()) return out.append(float_repr(value.as_number()));
  out.append(value.is<None>() ? "None" : "Undefined");
}

}  // namespace

Text to_text(const Value& value, Budget& budget) {
  if (const Text* text = value.get<Text>()) return *text;
  return value.is<Undefined>() ? Text() : to_repr(value, budget);
}

Text to_repr(const Value& value, Budget& budget) {
  TextBuilder out(budget);
  print(value, out);
  return out.finish();
}

std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  std::string text = fmt::format("{}", number);  // changes to an exponent where Python does
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

}  // namespace sfi::jinja
