#include "text/jinja/json.h"

#include <fmt/format.h>

#include <cmath>

#include "text/jinja/object.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

std::string escape(char32_t code) {
  const size_t named = std::u32string_view(U"\"\\\b\f\n\r\t").find(code);
  if (named != std::u32string_view::npos) return {'\\', "\"\\bfnrt"[named]};
  if (code < 0x10000) return fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
  return escape(0xD800 + ((code - 0x10000) >> 10)) + escape(0xDC00 + (code & 0x3FFU));
}

class Writer {
 public:
  Writer(const JsonStyle& style, TextBuilder& out) : style_(style), out_(out) {}

  void write(const Value& value) {
    out_.budget().step();
    if (const Text* text = value.get<Text>()) return write_string(*text);
    if (const Dict* dict = value.get<Dict>()) return write_dict(dict->entries());
    if (value.is_list_of_type(List::Type::list) || value.is_list_of_type(List::Type::tuple)) {
      const List& list = *value.get<List>();
      return write_members("[", "]", list.size(), [&](size_t i) { write(list[i]); });
    }
    write_scalar(value);
  }

 private:
  void write_scalar(const Value& value) {
    if (value.is<None>()) return out_.append("null");
    if (value.is<bool>()) return out_.append(value.truthy() ? "true" : "false");
    if (const double* number = value.get<double>(); number != nullptr && !std::isfinite(*number)) {
      if (std::isnan(*number)) return out_.append("NaN");
      return out_.append(*number < 0 ? "-Infinity" : "Infinity");
    }
    if (const auto* digits = object_as<LongInteger>(value)) return digits->print(out_);
    if (!value.is_number()) value.reject_as_not("a value that JSON can hold");
    out_.append(value.is<double>() ? float_repr(value.as_number())
                                   : std::to_string(value.as_integer()));
  }

  void write_string(const Text& text) {
    const auto is_plain = [&](char32_t code) {
      return code >= 0x20 && code != '"' && code != '\\' && (code < 0x7F || !style_.ensure_ascii);
    };
    out_.quote_all_if(text.has_quoted());
    out_.append("\"");
    for (std::string_view rest = text.view();;) {
      const size_t plain = prefix_bytes(rest, is_plain);
      out_.append(rest.substr(0, plain));
      if (plain == rest.size()) break;
      const Utf8Char c = first_char(rest.substr(plain));
      out_.append(escape(c.code));
      rest.remove_prefix(plain + c.size);
    }
    out_.append("\"");
  }

  void write_dict(const Dict::Entries& entries) {
    std::vector<size_t> order;
    if (style_.sort_keys) {
      std::vector<Value> keys;
      keys.reserve(entries.size());
      for (const auto& entry : entries) keys.push_back(entry.first);
      order = sorted_order(keys, false, out_.budget());
    }
    write_members("{", "}", entries.size(), [&](size_t i) {
      const auto& [key, value] = entries[order.empty() ? i : order[i]];
      const std::string_view quote = key.is<Text>() ? "" : "\"";
      out_.append(quote);
      write(key);
      out_.append(quote);
      out_.append(style_.key_separator);
      write(value);
    });
  }

  template <typename WriteMember>
  void write_members(std::string_view open, std::string_view close, size_t count,
                     WriteMember write_member) {
    out_.append(open);
    ++depth_;
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.append(style_.item_separator);
      start_line();
      write_member(i);
    }
    --depth_;
    if (count > 0) start_line();
    out_.append(close);
  }

  void start_line() {
    if (!style_.indent) return;
    out_.append("\n");
    out_.repeat(style_.indent->view(), depth_, style_.indent->has_quoted());
  }

  const JsonStyle& style_;
  TextBuilder& out_;
  size_t depth_ = 0;
};

}  // namespace

void write_json(const Value& value, const JsonStyle& style, TextBuilder& out) {
  Writer(style, out).write(value);
}

std::string Value::to_json() const {
  Budget budget({.max_steps = INT64_MAX, .max_bytes = INT64_MAX});
  TextBuilder out(budget);
  write_json(*this, {}, out);
  return out.take().text;
}

}  // namespace sfi::jinja
