// The methods of Python's str.
#include <algorithm>

#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtin.h"
#include "text/jinja/format.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// The part of the string between the arguments `start` and `end`, or nothing if `start` is later.
std::optional<std::string_view> window(const Call& call) {
  const Text& text = call.self().as_text();
  const int64_t start = call.integer_or("start", 0);
  const std::optional<int64_t> stop = slice_bound(call.or_none("end"));
  const size_t begin = char_offset(text.view(), start, call.budget());
  const size_t end = stop ? char_offset(text.view(), *stop, call.budget()) : text.size();
  if (begin > end || (begin == text.size() && start > count_chars(text.view())))
    return std::nullopt;
  return text.view().substr(begin, end - begin);
}

template <Side From>
Value find(const Call& call) {
  const std::string_view part = call.at("sub").as_text().view();
  const std::optional<std::string_view> within = window(call);
  if (!within) return Value::integer(-1);
  const size_t at = (From == Side::left ? find_first : find_last)(*within, part, call.budget());
  if (at == kNowhere) return Value::integer(-1);
  const std::string_view all = call.self().as_text().view();
  const Text before = call.self().as_text().substr(0, within->data() - all.data() + at);
  return Value::integer(length_of(Value(before), call.budget()));
}

template <Side From>
Value index(const Call& call) {
  Value found = find<From>(call);
  if (found.as_integer() < 0) refuse("the substring is not found");
  return found;
}

Value count(const Call& call) {
  const std::string_view part = call.at("sub").as_text().view();
  std::optional<std::string_view> rest = window(call);
  if (!rest) return Value::integer(0);
  call.budget().scan(rest->size());
  if (part.empty()) return Value::integer(count_chars(*rest) + 1);
  for (int64_t total = 0;; ++total) {
    const size_t at = find_first(*rest, part, call.budget());
    if (at == kNowhere) return Value::integer(total);
    rest->remove_prefix(at + part.size());
  }
}

bool has_affix(std::string_view text, const Value& affix, Side side, Budget& budget) {
  const std::string_view part = affix.as_text().view();
  budget.scan(part.size());
  return side == Side::left ? text.starts_with(part) : text.ends_with(part);
}

template <Side At>
Value starts_or_ends_with(const Call& call) {
  const Value& given = call.at("affix");
  const std::optional<std::string_view> within = window(call);
  if (!within) return Value::boolean(false);
  if (!given.is_list_of_type(List::Type::tuple)) {
    return Value::boolean(has_affix(*within, given, At, call.budget()));
  }
  for (const Value& affix : *given.get<List>()) {
    if (has_affix(*within, affix, At, call.budget())) return Value::boolean(true);
  }
  return Value::boolean(false);
}

template <Side At>
Value remove_affix(const Call& call) {
  const Text text = call.text();
  if (!has_affix(text.view(), call.at("affix"), At, call.budget())) return call.self();
  const size_t size = call.at("affix").as_text().size();
  return Value(text.substr(At == Side::left ? size : 0, text.size() - size));
}

template <Side From>
Value split_from(const Call& call) {
  return Value::list(split(call.text(), call.or_none("sep"), call.integer_or("maxsplit", -1), From,
                           call.budget()));
}

Value lines(const Call& call) {
  return Value::list(split_lines(call.text(), call.flag("keepends"), call.budget()));
}

template <Side From>
Value partition(const Call& call) {
  const Text text = call.text();
  const std::string_view separator = call.at("sep").as_text().view();
  if (separator.empty()) refuse("the separator is empty");
  size_t at = (From == Side::left ? find_first : find_last)(text.view(), separator, call.budget());
  const size_t size = at == kNowhere ? 0 : separator.size();
  if (at == kNowhere) at = From == Side::left ? text.size() : 0;
  return make_list(
      {Value(text.substr(0, at)), Value(text.substr(at, size)), Value(text.substr(at + size))},
      call.budget(), List::Type::tuple);
}

Value replace_parts(const Call& call) {
  return Value(replace(call.text(), call.at("old").as_text(), call.at("new").as_text(),
                       call.integer_or("count", -1), call.budget()));
}

Value join(const Call& call) {
  TextBuilder out(call.budget());
  Text separator;
  for (const Value& part : collect(call.at("iterable"), call.budget())) {
    out.append(std::exchange(separator, call.text()));
    out.append(part.as_text());
  }
  return Value(out.finish());
}

template <Side At>
Value pad_side(const Call& call) {
  return Value(pad(call.text(), call.at("width").as_integer(), call.text_or("fillchar", " "), At,
                   call.budget()));
}

Value zfill(const Call& call) {
  const Text text = call.text();
  const int sign = int{text.view().starts_with('-') || text.view().starts_with('+')};
  const int64_t width = std::max<int64_t>(call.at("width").as_integer(), 0) - sign;
  const Text digits = pad(text.substr(sign), width, Text("0", false), Side::left, call.budget());
  return Value(Text::concatenate(text.substr(0, sign), digits, call.budget()));
}

bool is_ascii(char32_t code) { return code < 0x80; }

template <bool (*Test)(char32_t), bool IfEmpty = false>
Value all_are(const Call& call) {
  const Text text = call.text();
  const size_t size = prefix_bytes(text.view(), Test);
  call.budget().scan(size);
  return Value::boolean(text.empty() ? IfEmpty : size == text.size());
}

Value format(const Call& call) {
  return Value(format_braces(call.text(), call.arguments(), call.budget()));
}

constexpr Builtin kMethods[] = {
    {"capitalize", "", in_case<Casing::sentence>},
    {"casefold", "", in_case<Casing::folded>},
    {"center", "width fillchar", pad_side<Side::both>},
    {"count", "sub start end", count},
    {"endswith", "affix start end", starts_or_ends_with<Side::right>},
    {"find", "sub start end", find<Side::left>},
    {"format", "*", format},
    {"index", "sub start end", index<Side::left>},
    {"isalnum", "", all_are<is_alphanumeric>},
    {"isalpha", "", all_are<is_letter>},
    {"isascii", "", all_are<is_ascii, true>},
    {"isdecimal", "", all_are<is_decimal>},
    {"isdigit", "", all_are<is_digit>},
    {"islower", "", is_in_case<false>},
    {"isnumeric", "", all_are<is_numeric>},
    {"isprintable", "", all_are<is_printable, true>},
    {"isspace", "", all_are<is_space>},
    {"isupper", "", is_in_case<true>},
    {"join", "iterable", join},
    {"ljust", "width fillchar", pad_side<Side::right>},
    {"lower", "", in_case<Casing::lower>},
    {"lstrip", "chars", strip_side<Side::left>},
    {"partition", "sep", partition<Side::left>},
    {"removeprefix", "affix", remove_affix<Side::left>},
    {"removesuffix", "affix", remove_affix<Side::right>},
    {"replace", "old new count", replace_parts},
    {"rfind", "sub start end", find<Side::right>},
    {"rindex", "sub start end", index<Side::right>},
    {"rjust", "width fillchar", pad_side<Side::left>},
    {"rpartition", "sep", partition<Side::right>},
    {"rsplit", "sep maxsplit", split_from<Side::right>},
    {"rstrip", "chars", strip_side<Side::right>},
    {"split", "sep maxsplit", split_from<Side::left>},
    {"splitlines", "keepends", lines},
    {"startswith", "affix start end", starts_or_ends_with<Side::left>},
    {"strip", "chars", strip_side<Side::both>},
    {"swapcase", "", in_case<Casing::swapped>},
    {"title", "", in_case<Casing::title>},
    {"upper", "", in_case<Casing::upper>},
    {"zfill", "width", zfill},
};

}  // namespace

std::span<const Builtin> text_methods() { return kMethods; }

}  // namespace sfi::jinja
