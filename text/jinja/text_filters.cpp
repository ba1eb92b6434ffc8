// The filters that make strings.
#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/format.h"
#include "text/jinja/json.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

// `width` is either the indentation itself or a number of spaces.
Text indentation(const Value& width, Budget& budget) {
  if (width.is<Text>()) return width.as_text();
  return pad(Text(), width.as_integer(), Text(" ", false), Side::left, budget);
}

Value string(const Call& call) { return Value(call.text()); }

template <bool Markup>
Value copy_as(const Call& call) {
  TextBuilder out(call.budget());
  out.append(call.text());
  return Value(out.finish(Markup));
}

Value escape(const Call& call) { return Value(escape_html(call.text(), call.budget())); }

Value force_escape(const Call& call) {
  return Value(escape_html(copy_as<false>(call).as_text(), call.budget()));
}

Value center(const Call& call) {
  return Value(
      pad(call.text(), call.integer_or("width", 80), Text(" ", false), Side::both, call.budget()));
}

Value replace_parts(const Call& call) {
  Budget& budget = call.budget();
  const Text text = call.text().is_markup() ? copy_as<false>(call).as_text() : call.text();
  return Value(replace(text, to_text(call.at("old"), budget), to_text(call.at("new"), budget),
                       call.integer_or("count", -1), budget));
}

Value format(const Call& call) {
  const auto& [positional, named] = call.arguments();
  if (!positional.empty() && !named.empty()) {
    refuse("'format' takes positional or named arguments, not both");
  }
  const Value values = named.empty() ? make_list(positional, call.budget(), List::Type::tuple)
                                     : make_dict(named, call.budget());
  return Value(format_percent(call.text(), values, call.budget()));
}

Value indent(const Call& call) {
  Budget& budget = call.budget();
  const Value* width = call.find("width");
  const Text prefix = indentation(width == nullptr ? Value::integer(4) : *width, budget);
  const Text text = Text::concatenate(call.self().as_text(), Text("\n", false), budget);
  const std::vector<Value> lines = split_lines(text, false, budget);
  const bool indents_blank = call.flag("blank");
  TextBuilder out(budget);
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.append("\n", text.has_quoted());
    if (i == 0 ? call.flag("first") : indents_blank || lines[i].truthy()) out.append(prefix);
    out.append(lines[i].as_text());
  }
  return Value(out.finish(call.self().as_text().is_markup()));
}

Value truncate(const Call& call) {
  Budget& budget = call.budget();
  const int64_t length = call.integer_or("length", 255);
  const int64_t leeway = call.integer_or("leeway", 5);
  const Text end = call.text_or("end", "...");
  const int64_t end_length = length_of(Value(end), budget);
  if (length < end_length || leeway < 0) refuse("'truncate' got too small a length or leeway");
  if (length_of(call.self(), budget) - length <= leeway) return call.self();
  Text kept = call.self().as_text();
  kept = kept.substr(0, char_offset(kept.view(), length - end_length, budget));
  if (!call.flag("killwords")) kept = kept.substr(0, kept.view().rfind(' '));
  return Value(Text::concatenate(kept, end, budget));
}

Value word_count(const Call& call) {
  const Text text = call.text();
  call.budget().step(text.size() / 4);
  int64_t count = 0;
  bool in_word = false;
  prefix_bytes(text.view(), [&](char32_t code) {
    const bool was_in_word = std::exchange(in_word, code == '_' || is_alphanumeric(code));
    count += int{in_word && !was_in_word};
    return true;
  });
  return Value::integer(count);
}

// The `tojson` of transformers. Unlike Jinja's own, it escapes no HTML and keeps the order of keys.
Value to_json(const Call& call) {
  JsonStyle style;
  style.ensure_ascii = call.flag("ensure_ascii");
  style.sort_keys = call.flag("sort_keys");
  if (const Value width = call.or_none("indent"); !width.is<None>()) {
    style.indent = indentation(width, call.budget());
    style.item_separator = ",";
  }
  TextBuilder out(call.budget());
  std::vector<Value> separators;
  if (const Value given = call.or_none("separators"); !given.is<None>()) {
    separators = collect(given, call.budget());
    if (separators.size() != 2) refuse("'tojson' needs two separators");
    style.item_separator = separators[0].as_text().view();
    style.key_separator = separators[1].as_text().view();
    for (const Value& separator : separators) out.quote_all_if(separator.as_text().has_quoted());
  }
  write_json(call.self(), style, out);
  return Value(out.finish());
}

constexpr Builtin kFilters[] = {
    {"capitalize", "", in_case<Casing::sentence>},
    {"center", "width", center},
    {"e", "", escape},
    {"escape", "", escape},
    {"forceescape", "", force_escape},
    {"format", "*", format},
    {"indent", "width first blank", indent},
    {"lower", "", in_case<Casing::lower>},
    {"replace", "old new count", replace_parts},
    {"safe", "", copy_as<true>},
    {"string", "", string},
    {"title", "", in_case<Casing::jinja_title>},
    {"tojson", "ensure_ascii indent separators sort_keys", to_json},
    {"trim", "chars", strip_side<Side::both>},
    {"truncate", "length killwords end leeway", truncate},
    {"upper", "", in_case<Casing::upper>},
    {"wordcount", "", word_count},
};

}  // namespace

std::span<const Builtin> text_filters() { return kFilters; }

}  // namespace sfi::jinja
